#include "daemon/node/jobs/write_queue.h"

#include <pthread.h>

#include <system_error>
#include <utility>

namespace ndtrace {
namespace {

constexpr size_t kWriteOverheadBytes = 512;
constexpr size_t kUrgentBytes = size_t{64} << 10;

}  // namespace

bool WriteQueue::IsBehind(const void* owner) const {
  const absl::MutexLock lock(&mutex_);
  return backlogs_.contains(owner);
}

bool WriteQueue::HasRoom(const void* owner, size_t bytes, bool urgent) const {
  const absl::MutexLock lock(&mutex_);
  const auto found = backlogs_.find(owner);
  if (found == backlogs_.end()) return true;
  const size_t spare = urgent ? kUrgentBytes : 0;
  return found->second.bytes + bytes <= kMaxOwnerBytes + spare &&
         bytes_ + bytes <= kMaxBytes + spare * backlogs_.size();
}

bool WriteQueue::EnsureThread() {
  if (finishing_) return false;
  try {
    if (threads_.size() <= backlogs_.size() && threads_.size() < max_threads_)
      threads_.emplace_back([this] { Work(); });
  } catch (const std::system_error&) {
    return !threads_.empty();
  }
  return !threads_.empty();
}

bool WriteQueue::Add(const void* owner, size_t bytes, int64_t patience_ns, std::function<void()> write) {
  absl::ReleasableMutexLock lock(&mutex_);
  if (!backlogs_.contains(owner) && !EnsureThread()) {
    lock.Release();
    write();
    return true;
  }
  if (backlogs_.empty()) progress_ns_ = MonotonicNs();
  Backlog& backlog = backlogs_[owner];
  if (backlog.writes.empty()) ready_.push_back(owner), added_.Signal();
  const uint64_t number = ++added_count_;
  backlog.writes.push_back({number, bytes + kWriteOverheadBytes, MonotonicNs(), std::move(write)});
  backlog.bytes += backlog.writes.back().bytes;
  bytes_ += backlog.writes.back().bytes;
  for (const int64_t deadline_ns = backlog.writes.front().added_ns + patience_ns;;) {
    const auto found = backlogs_.find(owner);
    if (found == backlogs_.end() || found->second.writes.front().number > number) return true;
    if (MonotonicNs() >= deadline_ns) return false;
    finished_.WaitWithTimeout(&mutex_, absl::Nanoseconds(deadline_ns - MonotonicNs()));
  }
}

void WriteQueue::Work() {
  pthread_setname_np(pthread_self(), "ndtrace-write");
  for (const void* owner = nullptr;;) {
    std::function<void()> run;
    {
      const absl::MutexLock lock(&mutex_);
      while (ready_.empty() && !finishing_) added_.Wait(&mutex_);
      if (ready_.empty()) return;
      owner = ready_.front();
      ready_.pop_front();
      run.swap(backlogs_.at(owner).writes.front().run);
    }
    std::exchange(run, nullptr)();
    const absl::MutexLock lock(&mutex_);
    Backlog& backlog = backlogs_.at(owner);
    backlog.bytes -= backlog.writes.front().bytes;
    bytes_ -= backlog.writes.front().bytes;
    backlog.writes.pop_front();
    if (backlog.writes.empty()) {
      backlogs_.erase(owner);
    } else {
      ready_.push_back(owner);
    }
    progress_ns_ = MonotonicNs();
    finished_.SignalAll();
  }
}

int64_t WriteQueue::StalledNs() const {
  const absl::MutexLock lock(&mutex_);
  return backlogs_.empty() ? 0 : MonotonicNs() - progress_ns_;
}

void WriteQueue::Finish() {
  std::vector<std::thread> threads;
  {
    const absl::MutexLock lock(&mutex_);
    finishing_ = true;
    threads.swap(threads_);
    added_.SignalAll();
  }
  for (std::thread& thread : threads) thread.join();
}

}  // namespace ndtrace
