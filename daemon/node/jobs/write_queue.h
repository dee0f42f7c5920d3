#pragma once

#include <deque>
#include <functional>
#include <map>
#include <thread>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "base/clock.h"

namespace ndtrace {

// Writes to the state folder on threads of its own, so that a slow or frozen disk holds up no agent's stream. The
// writes of one owner run one at a time, in order. Thread-safe; no job may be locked during its calls.
class WriteQueue {
 public:
  // What may wait for the disk.
  static constexpr size_t kMaxOwnerBytes = size_t{32} << 20;
  static constexpr size_t kMaxBytes = size_t{256} << 20;
  static constexpr int64_t kStuckNs = 5 * kSecond;

  // Without threads, each write runs in the call that adds it.
  explicit WriteQueue(size_t max_threads) : max_threads_(max_threads) {}
  ~WriteQueue() { Finish(); }

  // Whether the owner has writes that have not finished.
  bool IsBehind(const void* owner) const ABSL_LOCKS_EXCLUDED(mutex_);
  // An owner that is not behind always has room. `urgent` writes may take a little more than the limits.
  bool HasRoom(const void* owner, size_t bytes, bool urgent) const ABSL_LOCKS_EXCLUDED(mutex_);
  // Waits for the write, which holds back an owner that outruns the disk, but only until the owner's oldest write has
  // been waiting for `patience_ns`. Returns whether it has finished.
  bool Add(const void* owner, size_t bytes, int64_t patience_ns, std::function<void()> write)
      ABSL_LOCKS_EXCLUDED(mutex_);
  // For how long there have been writes of which none has finished.
  int64_t StalledNs() const ABSL_LOCKS_EXCLUDED(mutex_);
  // Waits for all writes. Later ones run in the call that adds them.
  void Finish() ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  struct Write {
    uint64_t number;
    size_t bytes;
    int64_t added_ns;
    std::function<void()> run;
  };
  struct Backlog {
    std::deque<Write> writes;  // The first may be running.
    size_t bytes = 0;
  };

  bool EnsureThread() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Work() ABSL_LOCKS_EXCLUDED(mutex_);

  const size_t max_threads_;
  mutable absl::Mutex mutex_;
  absl::CondVar added_;
  absl::CondVar finished_;
  std::map<const void*, Backlog> backlogs_ ABSL_GUARDED_BY(mutex_);  // None is empty.
  std::deque<const void*> ready_ ABSL_GUARDED_BY(mutex_);            // Owners whose first write is not running yet.
  std::vector<std::thread> threads_ ABSL_GUARDED_BY(mutex_);
  size_t bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t added_count_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t progress_ns_ ABSL_GUARDED_BY(mutex_) = 0;
  bool finishing_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace ndtrace
