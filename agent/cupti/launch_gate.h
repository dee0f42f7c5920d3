#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <optional>

namespace ndtrace::cupti {

// Finds a moment in which no thread is inside a launch call, and keeps it so for the few microseconds that a change to
// CUPTI takes. In CUPTI 13.0, a thread that is inside a launch when kernel records are turned on may never get a kernel
// record again, and the process may crash.
//
// This is the only place where a job's thread waits for the agent, and each wait has a deadline.
class LaunchGate {
 public:
  // Each of the job's threads has its own.
  struct Pass {
    uint32_t generation = 0;
    uint32_t depth = 0;
  };

  // On the job's threads, from the callbacks around a launch. Calls may nest, and a Leave may lack its Enter.
  void Enter(Pass& pass) {
    if (const uint32_t generation = generation_.load(std::memory_order_relaxed); pass.generation != generation) {
      pass = {generation, 0};
    }
    if (pass.depth++ > 0) return;
    // Each side writes its own variable before it reads the other's, so at least one of them sees the other.
    ++inside_;
    if (closed_until_ns_ != 0) [[unlikely]]
      WaitOutside();
  }
  void Leave(Pass& pass) {
    if (pass.generation == generation_.load(std::memory_order_relaxed) && pass.depth > 0 && --pass.depth == 0)
      --inside_;
  }

  // Forgets the threads that are inside. Call it while the callbacks are off.
  void Reset();

  // Runs `change` in such a moment, and returns how long launches were held. Returns nothing, without running it,
  // if some thread stayed inside a launch for `max_wait_ns`.
  std::optional<int64_t> RunBetweenLaunches(int64_t max_wait_ns, const std::function<void()>& change);

  // Whether a moment came within `max_wait_ns` in which no thread was inside. It holds nobody back.
  bool AwaitEmpty(int64_t max_wait_ns) const;

 private:
  [[gnu::cold]] void WaitOutside();

  std::atomic<uint32_t> generation_{1};
  std::atomic<int> inside_{0};
  std::atomic<int64_t> closed_until_ns_{0};
};

}  // namespace ndtrace::cupti
