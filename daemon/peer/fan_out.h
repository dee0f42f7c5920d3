#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <limits>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "daemon/peer/directory.h"
#include "daemon/peer/links.h"

namespace ndtrace {

// One daemon, and what its latest call gave.
struct Contact {
  PeerTarget target;  // Its name becomes the daemon's own once that is known.
  bool local = false;
  bool asked = false;
  bool duplicate = false;  // It proved to be another contact's daemon.
  absl::Status status;     // Why it did not answer, or its refusal.
  bool answered = false;
  pb::PeerReply reply;
  // Added to the coordinator's host time it gives this host's, to within half the round trip.
  int64_t offset_ns = 0;
  int64_t round_trip_ns = std::numeric_limits<int64_t>::max();
};

using Contacts = std::vector<Contact*>;

// The coordinating daemon, which answers without a network.
struct LocalPeer {
  std::string name;
  std::function<int64_t()> now;
  std::function<pb::PeerReply(const pb::PeerRequest&)> answer;
};

// One user's request on its way to many daemons. Not thread-safe.
class FanOut {
 public:
  // Each request is a copy of `identity`, which says who asks.
  FanOut(const PeerOptions& options, LocalPeer local, std::unique_ptr<PeerLinks> links, pb::PeerRequest identity);

  Contact& self() { return contacts_.front(); }
  const PeerOptions& options() const { return options_; }

  // Each name's contacts, new or known.
  std::vector<Contacts> Add(const std::vector<std::string>& names);
  // All of them in one list, with this daemon first.
  Contacts AddWithSelf(const std::vector<std::string>& names);

  // Asks them all at once, and waits for the configured timeout plus `work_ns`. A daemon that dies, stops or is cut off
  // is given up on after about the timeout alone.
  void Ask(const Contacts& contacts, const std::function<void(const Contact&, pb::PeerRequest&)>& fill,
           int64_t work_ns = 0);

  // A host time of the coordinator, `lead_ns` after a request sent now will have reached all of them. It compares their
  // monotonic clocks to do so, and whoever fails to answer is left with an error.
  int64_t AgreeOnTime(const Contacts& contacts, int64_t lead_ns);

  // As PeerLinks::Fetch, for contacts that have answered. None may be local.
  void Fetch(const Contacts& contacts, const pb::FetchRequest& request, int64_t timeout_ns,
             const std::function<bool(size_t index, pb::FetchChunk&)>& take);

 private:
  bool IsSelf(const std::string& name) const;
  void Take(Contact& contact, absl::StatusOr<pb::PeerReply> reply);

  const PeerOptions& options_;
  const LocalPeer local_;
  const std::unique_ptr<PeerLinks> links_;
  const pb::PeerRequest identity_;
  std::deque<Contact> contacts_;
  std::map<std::string, Contact*> by_endpoint_;
  std::map<uint64_t, Contact*> by_daemon_;
};

}  // namespace ndtrace
