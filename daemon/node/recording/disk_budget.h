#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "daemon/node/jobs/options.h"

namespace ndtrace {

struct DiskUse {
  uid_t uid = 0;
  int64_t bytes = 0;
  int64_t age_ns = 0;  // Since it ended.
  bool running = false;
  bool spared = false;      // Its user is likely to fetch it soon.
  bool superseded = false;  // It is a sample, and its job has enough newer ones.
};

// Decides which recordings make way for others, and when there is no more room. It touches no file. Thread-safe, and
// it may be called with a job locked.
class DiskBudget {
 public:
  explicit DiskBudget(DiskLimits limits) : limits_(limits) {}

  // Resets the totals to `uses`, and returns the indices of the recordings to remove: those past their age or
  // superseded, and those whose room is needed by a running recording or by the user `starting`. It counts them as
  // gone.
  std::vector<size_t> ChooseRemovals(std::span<const DiskUse> uses, int64_t free_bytes, std::optional<uid_t> starting);
  // Counts bytes that were written since.
  void Charge(uid_t uid, int64_t bytes);
  // Why this user's recordings must end. It is empty if they may go on.
  std::string Shortage(uid_t uid) const;
  // A recording that must end still gets some room for its last records. This tells whether that is used up too.
  bool Exhausted(uid_t uid) const;

 private:
  void AddUse(uid_t uid, int64_t bytes) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  int64_t UserRoom(uid_t uid) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  int64_t SharedRoom() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const DiskLimits limits_;
  mutable absl::Mutex mutex_;
  std::map<uid_t, int64_t> used_ ABSL_GUARDED_BY(mutex_);
  int64_t total_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t free_ ABSL_GUARDED_BY(mutex_) = DiskLimits::kNone;
};

}  // namespace ndtrace
