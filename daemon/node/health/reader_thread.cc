#include "daemon/node/health/reader_thread.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>

#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"

namespace ndtrace {
namespace {

constexpr size_t kMaxWaitingReadings = 256;
// A reader pauses for this many times its CPU time, so that it takes at most a twentieth of a core.
constexpr int64_t kPausePerCost = 20;
constexpr absl::Duration kEndWait = absl::Milliseconds(20);

constinit std::atomic<int> running_readers = 0;

int64_t ThreadCpuNs() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return time.tv_sec * kSecond + time.tv_nsec;
}

}  // namespace

struct ReaderThread::State {
  void Run(const Read& read) {
    int64_t pause_ns = 0, last_cost_ns = 0;
    while (const std::optional<HealthDemand> now = AwaitTurn(pause_ns)) {
      const int64_t cpu_ns = ThreadCpuNs();
      Readings readings = read(*now);
      readings.time = HostTime{MonotonicNs()};
      for (pb::HardwareEvent& event : readings.events) {
        event.set_time_ns(readings.time);
        event.set_wall_ns(absl::GetCurrentTimeNanos());
      }
      // One dear reading, such as that which opens NVML, does not count.
      const int64_t cost_ns = ThreadCpuNs() - cpu_ns;
      pause_ns = std::max(readings.pause_ns, kPausePerCost * std::min(cost_ns, last_cost_ns));
      last_cost_ns = cost_ns;
      const absl::MutexLock lock(&mutex);
      busy_since.reset();
      if (waiting.size() < kMaxWaitingReadings) waiting.push_back(std::move(readings));
    }
  }

  // Returns nothing if the thread is to end.
  std::optional<HealthDemand> AwaitTurn(int64_t pause_ns) {
    const absl::MutexLock lock(&mutex);
    mutex.AwaitWithTimeout(absl::Condition(&woken), absl::Nanoseconds(pause_ns));
    if (stopped) return std::nullopt;
    woken = false;
    busy_since = MonotonicNs();
    return demand;
  }

  absl::Mutex mutex;
  HealthDemand demand ABSL_GUARDED_BY(mutex);
  std::vector<Readings> waiting ABSL_GUARDED_BY(mutex);
  std::optional<int64_t> busy_since ABSL_GUARDED_BY(mutex);
  bool woken ABSL_GUARDED_BY(mutex) = false;
  bool stopped ABSL_GUARDED_BY(mutex) = false;
  bool ended ABSL_GUARDED_BY(mutex) = false;
};

ReaderThread::ReaderThread(const char* thread_name, Read read) : state_(std::make_shared<State>()) {
  ++running_readers;
  thread_ = std::thread([thread_name, state = state_, read = std::move(read)]() mutable {
    pthread_setname_np(pthread_self(), thread_name);
    state->Run(read);
    read = nullptr;  // Closing a source can get stuck too.
    --running_readers;
    const absl::MutexLock lock(&state->mutex);
    state->ended = true;
  });
}

ReaderThread::~ReaderThread() {
  bool ended = false;
  {
    const absl::MutexLock lock(&state_->mutex);
    state_->stopped = state_->woken = true;
    ended = state_->mutex.AwaitWithTimeout(absl::Condition(&state_->ended), kEndWait);
  }
  ended ? thread_.join() : thread_.detach();
}

void ReaderThread::SetDemand(const HealthDemand& demand) {
  const absl::MutexLock lock(&state_->mutex);
  state_->woken |=
      (demand.has_jobs && !state_->demand.has_jobs) || (!demand.recorded.empty() && state_->demand.recorded.empty());
  state_->demand = demand;
}

std::vector<Readings> ReaderThread::Take() {
  const absl::MutexLock lock(&state_->mutex);
  return std::exchange(state_->waiting, {});
}

int64_t ReaderThread::BusyNs() const {
  const absl::MutexLock lock(&state_->mutex);
  const int64_t now_ns = MonotonicNs();
  return now_ns - state_->busy_since.value_or(now_ns);
}

bool ReaderThread::AnyRunning() { return running_readers > 0; }

}  // namespace ndtrace
