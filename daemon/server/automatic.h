#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "daemon/server/coordinator.h"

namespace ndtrace {

// Records the jobs that have slowed or are due a sample, on all their hosts and as their owners would, and keeps the
// reports. For one thread, which it holds up for seconds at a time.
class AutomaticCapture {
 public:
  AutomaticCapture(Host& host, std::function<Coordinator(const Caller&)> coordinator)
      : host_(host), coordinator_(std::move(coordinator)) {}

  // Call it several times a second.
  void Poll();

 private:
  struct Running {
    pb::JobSelector job;
    uint64_t recording = 0;
    int64_t ask_at_ns = 0;
    int64_t deadline_ns = 0;
  };

  Coordinator OwnerOf(const pb::JobSelector& job) const { return coordinator_({.uid = job.uid()}); }
  pb::StartRequest RequestFor(const SlowedJob& slowed) const;
  absl::Status Begin(const pb::StartRequest& request, int64_t step_ns);
  bool HasEnded(Running& running);
  // Gives the verdict.
  absl::StatusOr<std::string> KeepReport(const Running& running, const std::filesystem::path& folder);
  void Finish(const Running& running);

  Host& host_;
  const std::function<Coordinator(const Caller&)> coordinator_;
  std::vector<Running> running_;
};

}  // namespace ndtrace
