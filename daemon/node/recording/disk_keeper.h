#pragma once

#include "daemon/node/jobs/job_table.h"
#include "daemon/node/recording/disk_budget.h"

namespace ndtrace {

// Keeps the state folder within its limits. Thread-safe.
class DiskKeeper {
 public:
  explicit DiskKeeper(JobTable& jobs) : jobs_(jobs), budget_(jobs.options().disk) {}

  DiskBudget& budget() { return budget_; }
  // Removes recordings for their age or for room, and ends those that have no room left. `starting` is a user who is
  // about to record. Without one, it does nothing more than once a second unless RequestSweep was called.
  void Sweep(std::optional<uid_t> starting = std::nullopt) ABSL_LOCKS_EXCLUDED(sweep_mutex_);
  void RequestSweep() { sweep_requested_ = true; }

 private:
  JobTable& jobs_;
  DiskBudget budget_;
  std::atomic<bool> sweep_requested_ = false;
  absl::Mutex sweep_mutex_;  // Admits one sweep at a time.
  HostTime next_sweep_at_ ABSL_GUARDED_BY(sweep_mutex_){};
};

}  // namespace ndtrace
