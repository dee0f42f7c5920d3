#include "agent/cupti/launch_gate.h"

#include <chrono>
#include <thread>

#include "base/clock.h"

namespace ndtrace::cupti {
namespace {

// A launch into a full queue lasts until a kernel ends. Other threads are not held for that long, but tried again.
constexpr int64_t kAttemptNs = 2 * kMillisecond;
// In case CUPTI needs something of a thread that is being held.
constexpr int64_t kLongestHoldNs = kSecond;

void Doze(int64_t ns) { std::this_thread::sleep_for(std::chrono::nanoseconds(ns)); }

}  // namespace

void LaunchGate::WaitOutside() {
  const auto closed = [&] {
    const int64_t until_ns = closed_until_ns_;
    return until_ns != 0 && MonotonicNs() < until_ns;
  };
  for (; closed(); ++inside_) {
    --inside_;
    while (closed()) Doze(20 * kMicrosecond);
  }
}

void LaunchGate::Reset() {
  ++generation_;
  inside_ = 0;
}

std::optional<int64_t> LaunchGate::RunBetweenLaunches(int64_t max_wait_ns, const std::function<void()>& change) {
  for (const int64_t deadline_ns = MonotonicNs() + max_wait_ns;; Doze(kAttemptNs)) {
    const int64_t closed_ns = MonotonicNs();
    closed_until_ns_ = closed_ns + kLongestHoldNs;
    while (inside_ > 0 && MonotonicNs() < closed_ns + kAttemptNs) Doze(10 * kMicrosecond);
    const bool empty = inside_ <= 0;
    if (empty) change();
    closed_until_ns_ = 0;
    if (empty) return MonotonicNs() - closed_ns;
    if (MonotonicNs() >= deadline_ns) return std::nullopt;
  }
}

bool LaunchGate::AwaitEmpty(int64_t max_wait_ns) const {
  for (const int64_t deadline_ns = MonotonicNs() + max_wait_ns; inside_ > 0; Doze(200 * kMicrosecond)) {
    if (MonotonicNs() >= deadline_ns) return false;
  }
  return true;
}

}  // namespace ndtrace::cupti
