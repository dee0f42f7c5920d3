#pragma once

#include <map>

#include "daemon/cluster/coordinator.h"

namespace ndtrace {

// Tells all of a job's hosts of an event that this one has noticed, and runs the command, unless another host has done
// so already. Returns whether this one did. It can take seconds.
bool AnnounceEvent(Node& node, const CoordinatorFactory& make_coordinator, const pb::JobSelector& job, pb::Event event);

// Announces slowdowns and recoveries, and looks for stragglers in the jobs whose rank 0 is on this host. It is not
// thread-safe, and a call can take seconds.
class JobEvents {
 public:
  JobEvents(Node& node, const CoordinatorFactory& make_coordinator)
      : node_(node), make_coordinator_(make_coordinator) {}

  // Call it several times a second.
  void Poll();

 private:
  struct Comparisons {
    HostTime first_at{};
    HostTime next_at{};
    uint64_t repeated = 0;           // StepProgress::repeated at the latest.
    uint64_t slowdown = 0;           // The id of the job's slowdown then.
    std::vector<std::string> hosts;  // The job's other hosts, if all are known.
    pb::StragglerCheck latest;
  };

  // An older daemon, or one that dies meanwhile, gives its verdict on a stall without announcing it.
  void AnnounceIfStalledUnsaid(const std::shared_ptr<Job>& job);
  bool IsDue(Job& job, Comparisons& comparisons) const;
  void LookForStraggler(Job& job, Comparisons& comparisons);
  void AnnounceAndLog(const pb::JobSelector& job, const pb::Event& event);

  Node& node_;
  const CoordinatorFactory& make_coordinator_;
  std::map<std::weak_ptr<Job>, Comparisons, std::owner_less<>> comparisons_;
  std::map<std::weak_ptr<Job>, HostTime, std::owner_less<>> announce_stall_at_;
};

}  // namespace ndtrace
