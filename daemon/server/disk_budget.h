#pragma once

// Decides which recordings make way for others, and when there is no more room. It touches no file.

#include <sys/types.h>

#include <cstdint>
#include <limits>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace ndtrace {

struct DiskLimits {
  static constexpr int64_t kNone = std::numeric_limits<int64_t>::max() / 2;

  int64_t user_bytes = kNone;
  int64_t total_bytes = kNone;
  int64_t free_bytes = 0;  // What the file system is to keep free.
  int64_t age_ns = kNone;
};

struct DiskUse {
  uid_t uid = 0;
  int64_t bytes = 0;
  int64_t age_ns = 0;  // Since it ended.
  bool running = false;
  bool spared = false;  // Its user is likely to fetch it soon.
};

// Not thread-safe.
class DiskBudget {
 public:
  explicit DiskBudget(DiskLimits limits) : limits_(limits) {}

  // Takes stock, and gives the indices of the recordings to remove: those past their age, and those that stand in the
  // way of a running recording or of one that `starting` is about to begin. It counts them as gone.
  std::vector<size_t> Settle(std::span<const DiskUse> uses, int64_t free_bytes, std::optional<uid_t> starting);

  // For what is written between two calls of Settle.
  void Charge(uid_t uid, int64_t bytes);

  // Why this user's recordings must end, or nothing.
  std::string Shortage(uid_t uid) const;
  // A recording that must end still gets some room for its last records. This tells whether that is used up too.
  bool Exhausted(uid_t uid) const;

 private:
  int64_t UserRoom(uid_t uid) const;
  int64_t SharedRoom() const;

  DiskLimits limits_;
  std::map<uid_t, int64_t> used_;
  int64_t total_ = 0;
  int64_t free_ = DiskLimits::kNone;
};

}  // namespace ndtrace
