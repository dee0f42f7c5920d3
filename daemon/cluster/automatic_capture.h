#pragma once

#include <vector>

#include "daemon/cluster/coordinator.h"

namespace ndtrace {

// Records the jobs that have slowed or are due a sample, on all their hosts and as their owners would, and keeps the
// reports. It is not thread-safe, and a call can take seconds.
class AutomaticCapture {
 public:
  AutomaticCapture(Node& node, const CoordinatorFactory& make_coordinator)
      : node_(node), make_coordinator_(make_coordinator) {}

  // Call it several times a second.
  void Poll();

 private:
  struct Running {
    pb::JobSelector job;
    uint64_t recording = 0;
    HostTime ask_hosts_at{};
    HostTime deadline{};
  };

  Coordinator AsOwnerOf(const pb::JobSelector& job) const { return make_coordinator_({.uid = job.uid()}); }
  absl::Status Begin(const pb::StartRequest& request, int64_t step_ns);
  bool HasEnded(Running& running);
  // Returns the verdict.
  absl::StatusOr<std::string> FetchAndReport(const Running& running, const std::filesystem::path& folder);
  void Finish(const Running& running);

  Node& node_;
  const CoordinatorFactory& make_coordinator_;
  std::vector<Running> running_;
};

std::string JobInLog(const pb::JobSelector& job);

}  // namespace ndtrace
