#include "base/parallel.h"

#include <algorithm>
#include <atomic>
#include <exception>
#include <system_error>
#include <thread>
#include <vector>

#include "absl/synchronization/mutex.h"

namespace ndtrace {

absl::Status ParallelFor(size_t count, const std::function<absl::Status(size_t)>& work, bool waits_for_disk) {
  // The machine may be a training node, whose cores belong to the job.
  constexpr size_t kMaxThreads = 8;
  const size_t useful_threads = waits_for_disk ? kMaxThreads : std::thread::hardware_concurrency();
  std::atomic<size_t> next = 0;
  struct {
    absl::Mutex mutex;
    absl::Status status ABSL_GUARDED_BY(mutex);
    std::exception_ptr thrown ABSL_GUARDED_BY(mutex);
  } outcome;
  const auto drain = [&] {
    for (size_t index = next++; index < count; index = next++) {
      absl::Status status;
      std::exception_ptr thrown;
      try {
        status = work(index);
      } catch (...) {
        thrown = std::current_exception();
      }
      if (status.ok() && !thrown) continue;
      next = count;
      const absl::MutexLock lock(&outcome.mutex);
      outcome.status.Update(status);
      if (thrown) outcome.thrown = thrown;
    }
  };
  {
    std::vector<std::jthread> threads;
    for (size_t i = 1; i < std::min({count, kMaxThreads, useful_threads}); ++i) {
      try {
        threads.emplace_back(drain);
      } catch (const std::system_error&) {
        break;  // The threads that there are do the work.
      }
    }
    drain();
  }
  const absl::MutexLock lock(&outcome.mutex);
  if (outcome.thrown) std::rethrow_exception(outcome.thrown);
  return outcome.status;
}

}  // namespace ndtrace
