#include "base/parallel.h"

#include <algorithm>
#include <atomic>
#include <thread>
#include <vector>

#include "absl/synchronization/mutex.h"

namespace ndtrace {

absl::Status ParallelFor(size_t count, const std::function<absl::Status(size_t)>& work) {
  // The machine may be a training node, whose cores belong to the job.
  constexpr size_t kMaxThreads = 8;
  std::atomic<size_t> next = 0;
  struct {
    absl::Mutex mutex;
    absl::Status status ABSL_GUARDED_BY(mutex);
  } outcome;
  const auto drain = [&] {
    for (size_t index = next++; index < count; index = next++) {
      const absl::Status status = work(index);
      if (status.ok()) continue;
      next = count;
      const absl::MutexLock lock(&outcome.mutex);
      outcome.status.Update(status);
    }
  };
  {
    std::vector<std::jthread> threads;
    for (size_t i = 1; i < std::min({count, kMaxThreads, size_t{std::thread::hardware_concurrency()}}); ++i) {
      threads.emplace_back(drain);
    }
    drain();
  }
  const absl::MutexLock lock(&outcome.mutex);
  return outcome.status;
}

}  // namespace ndtrace
