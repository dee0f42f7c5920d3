#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <limits>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/times.h"
#include "daemon/cluster/directory.h"
#include "proto/control.pb.h"

namespace ndtrace {

// Connections to other daemons, for one request. A method makes all its calls at once and on the calling thread, and
// returns when each has ended. `index` is a position in `endpoints`.
class PeerLinks {
 public:
  virtual ~PeerLinks() = default;

  // `make` is called just before a request is sent, and `take` as soon as its reply is seen.
  virtual void Ask(const std::vector<HostPort>& endpoints, int64_t timeout_ns,
                   const std::function<pb::PeerRequest(size_t index)>& make,
                   const std::function<void(size_t index, absl::StatusOr<pb::PeerReply>)>& take) = 0;

  // If `take` returns false, all the calls are cancelled. `end` is called once for each.
  virtual void Fetch(const std::vector<HostPort>& endpoints, int64_t timeout_ns, const pb::PeerRequest& request,
                     const std::function<bool(size_t index, pb::FetchChunk&)>& take,
                     const std::function<void(size_t index, const absl::Status&)>& end) = 0;
};

// A daemon that takes part in a request, and the result of the latest call to it.
struct Peer {
  PeerTarget target;  // Its name becomes the daemon's own once that is known.
  bool local = false;
  bool asked = false;
  bool duplicate = false;  // It proved to be another peer's daemon.
  absl::Status status;     // Why it did not answer, or its refusal.
  bool answered = false;
  pb::PeerReply reply;
  // Added to the coordinator's host time it gives this host's, to within half the round trip.
  int64_t offset_ns = 0;
  int64_t round_trip_ns = std::numeric_limits<int64_t>::max();
};

using Peers = std::vector<Peer*>;

inline Peers WithoutFailed(Peers peers) {
  std::erase_if(peers, [](const Peer* peer) { return !peer->status.ok(); });
  return peers;
}

// The coordinating daemon, which answers without a network.
struct LocalPeer {
  std::string name;
  std::function<HostTime()> now;
  std::function<pb::PeerReply(const pb::PeerRequest&)> answer;
};

// Sends the calls of one user's request to many daemons. Not thread-safe.
class FanOut {
 public:
  // Each request is a copy of `identity`, which says who asks.
  FanOut(const PeerOptions& options, LocalPeer local, std::unique_ptr<PeerLinks> links, pb::PeerRequest identity);

  Peer& self() { return peers_.front(); }
  const PeerOptions& options() const { return options_; }
  // With this daemon.
  size_t size() const { return peers_.size(); }

  // Returns each name's peers, and adds those that are new.
  std::vector<Peers> Add(const std::vector<std::string>& names);
  // The same, but in one list, with this daemon first.
  Peers AddWithSelf(const std::vector<std::string>& names);

  // Asks them all at once, and waits for the configured timeout plus `work_ns`. A daemon that dies, stops or is cut off
  // is given up on after about the timeout alone. Many are asked through relays, which are the first of each few; the
  // hosts of a relay that fails are then asked directly, and may so get a request twice.
  void Ask(const Peers& peers, const std::function<void(const Peer&, pb::PeerRequest&)>& fill, int64_t work_ns = 0);

  // Returns the coordinator's time `lead_ns` after a request sent now will have reached all of them. It compares their
  // monotonic clocks to do so. A peer that fails to answer is left with an error.
  HostTime AgreeOnTime(const Peers& peers, int64_t lead_ns);

  // Makes the calls that a coordinator has asked this daemon to pass on, and adds the results to its own reply. The
  // hosts are told to probe `own_clock` in place of the coordinator's.
  pb::PeerReply Relay(const pb::PeerRelay& relay, const pb::ClockReference& own_clock);

  // As PeerLinks::Fetch, for peers that have answered. None may be local.
  void Fetch(const Peers& peers, const pb::FetchRequest& request, int64_t timeout_ns,
             const std::function<bool(size_t index, pb::FetchChunk&)>& take);

 private:
  using RequestFor = std::function<pb::PeerRequest(const Peer&)>;

  bool IsSelf(const std::string& name) const;
  void AskDirectly(const Peers& remote, const RequestFor& request_for, int64_t work_ns);
  // Returns the peers that no relay has asked.
  Peers AskThroughRelays(const Peers& remote, const RequestFor& request_for, int64_t work_ns);

  const PeerOptions& options_;
  const LocalPeer local_;
  const std::unique_ptr<PeerLinks> links_;
  const pb::PeerRequest identity_;
  bool is_relay_ = false;
  std::deque<Peer> peers_;
  std::map<std::string, Peer*> by_endpoint_;
  std::map<uint64_t, Peer*> by_daemon_;
};

}  // namespace ndtrace
