#pragma once

#include <functional>

#include "daemon/clock/probe_service.h"
#include "daemon/server/host.h"

namespace ndtrace {

// Gives false if nobody is listening any more.
using ChunkSink = std::function<bool(pb::FetchChunk&)>;

// The longest that a daemon probes another's clock for `doctor`.
inline constexpr int64_t kCheckProbingNs = 2 * kSecond;

// Serves what a coordinator asks of this host, be that another daemon or this one. Thread-safe.
class Responder {
 public:
  explicit Responder(Host& host, ProbeService* probes = nullptr) : host_(host), probes_(probes) {}

  Host& host() const { return host_; }
  // Null if this daemon neither sends nor answers clock probes.
  const ProbeService* probes() const { return probes_; }

  // `caller` is what this host grants to the user that the request names.
  pb::PeerReply Answer(const Caller& caller, const pb::PeerRequest& request) const;
  absl::Status SendPart(const Caller& caller, const pb::FetchRequest& request, const ChunkSink& send) const;

 private:
  absl::Status Dispatch(const Caller& caller, const pb::PeerRequest& request, pb::PeerReply& reply) const;

  Host& host_;
  ProbeService* const probes_;
  const uint64_t id_ = RandomId();
};

}  // namespace ndtrace
