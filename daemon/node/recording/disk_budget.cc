#include "daemon/node/recording/disk_budget.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "absl/strings/str_cat.h"
#include "base/text.h"

namespace ndtrace {
namespace {

constexpr int64_t kMostGraceBytes = int64_t{64} << 20;
// Without this bound, a stream of tiny recordings could never be removed as fast as it comes.
constexpr int kMostSparedOfUser = 64;

int64_t GraceOf(int64_t limit) { return std::min(limit / 10, kMostGraceBytes); }

}  // namespace

std::vector<size_t> DiskBudget::ChooseRemovals(std::span<const DiskUse> uses, int64_t free_bytes,
                                               std::optional<uid_t> starting) {
  std::set<uid_t> writers;
  if (starting) writers.insert(*starting);
  const absl::MutexLock lock(&mutex_);
  used_.clear();
  total_ = 0;
  for (const DiskUse& use : uses) {
    AddUse(use.uid, use.bytes);
    if (use.running) writers.insert(use.uid);
  }
  free_ = free_bytes;

  std::vector<size_t> newest_first(uses.size()), removed;
  std::iota(newest_first.begin(), newest_first.end(), 0);
  std::ranges::sort(newest_first, {}, [&](size_t index) { return uses[index].age_ns; });
  const auto remove = [&](size_t index) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    AddUse(uses[index].uid, -uses[index].bytes);
    removed.push_back(index);
  };
  std::map<uid_t, std::vector<size_t>> removable;  // Each user's oldest is last.
  std::map<uid_t, int> spared;
  for (const size_t index : newest_first) {
    const DiskUse& use = uses[index];
    if (use.running || (use.spared && ++spared[use.uid] <= kMostSparedOfUser)) continue;
    use.age_ns > limits_.age_ns || use.superseded ? remove(index) : removable[use.uid].push_back(index);
  }
  for (const uid_t uid : writers) {
    for (auto& own = removable[uid]; UserRoom(uid) <= 0 && !own.empty(); own.pop_back()) remove(own.back());
  }
  // A user who is past their own quota may not displace the others' recordings.
  const auto within_quota = [&](uid_t uid) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return UserRoom(uid) > 0; };
  const auto used_by = [&](const auto& each) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return used_[each.first]; };
  while (SharedRoom() <= 0 && std::ranges::any_of(writers, within_quota)) {
    std::erase_if(removable, [](const auto& each) { return each.second.empty(); });
    if (removable.empty()) break;
    auto& largest = std::ranges::max_element(removable, {}, used_by)->second;
    remove(largest.back());
    largest.pop_back();
  }
  return removed;
}

void DiskBudget::Charge(uid_t uid, int64_t bytes) {
  const absl::MutexLock lock(&mutex_);
  AddUse(uid, bytes);
}

void DiskBudget::AddUse(uid_t uid, int64_t bytes) {
  used_[uid] += bytes;
  total_ += bytes;
  free_ -= bytes;
}

int64_t DiskBudget::UserRoom(uid_t uid) const {
  const auto found = used_.find(uid);
  return limits_.user_bytes - (found == used_.end() ? 0 : found->second);
}

int64_t DiskBudget::SharedRoom() const { return std::min(limits_.total_bytes - total_, free_ - limits_.free_bytes); }

std::string DiskBudget::Shortage(uid_t uid) const {
  const absl::MutexLock lock(&mutex_);
  if (UserRoom(uid) <= 0) {
    return absl::StrCat("this user's recordings fill their quota of ", FormatBytes(limits_.user_bytes),
                        " (ndtraced --user-quota-mib)");
  }
  if (total_ >= limits_.total_bytes) {
    return absl::StrCat("recordings fill the daemon's ", FormatBytes(limits_.total_bytes),
                        " (ndtraced --max-disk-mib)");
  }
  if (SharedRoom() > 0) return "";
  return absl::StrCat("the daemon's disk has no more than ", FormatBytes(limits_.free_bytes),
                      " free (ndtraced --min-free-mib)");
}

bool DiskBudget::Exhausted(uid_t uid) const {
  const absl::MutexLock lock(&mutex_);
  return UserRoom(uid) <= -GraceOf(limits_.user_bytes) ||
         total_ >= limits_.total_bytes + GraceOf(limits_.total_bytes) ||
         (limits_.free_bytes > 0 && free_ <= limits_.free_bytes - GraceOf(limits_.free_bytes));
}

}  // namespace ndtrace
