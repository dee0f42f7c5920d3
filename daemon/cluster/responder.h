#pragma once

#include <functional>

#include "daemon/clock/probe_service.h"
#include "daemon/node/node.h"

namespace ndtrace {

// Returns false if nobody is listening any more.
using ChunkSink = std::function<bool(pb::FetchChunk&)>;

// The longest that a daemon probes another's clock for `doctor`.
inline constexpr int64_t kCheckProbingNs = 2 * kSecond;

// Passes a coordinator's calls to the parts of this host's node. The coordinator may be in this daemon or another.
// Thread-safe.
class Responder {
 public:
  explicit Responder(Node& node, ProbeService* probes = nullptr) : node_(node), probes_(probes) {}

  const NodeOptions& options() const { return node_.jobs.options(); }
  // Null if this daemon neither sends nor answers clock probes.
  const ProbeService* probes() const { return probes_; }

  // `caller` is what this host grants to the user that the request names.
  pb::PeerReply Answer(const Caller& caller, const pb::PeerRequest& request) const;
  absl::Status SendPart(const Caller& caller, const pb::FetchRequest& request, const ChunkSink& send) const;

 private:
  absl::Status Dispatch(const Caller& caller, const pb::PeerRequest& request, pb::PeerReply& reply) const;

  Node& node_;
  ProbeService* const probes_;
  const uint64_t id_ = RandomId();
};

}  // namespace ndtrace
