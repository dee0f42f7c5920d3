#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

#include "agent/cupti/api.h"

namespace ndtrace::cupti {

inline constexpr char kOtherProfiler[] = "another profiler, such as torch.profiler, uses CUPTI in the process";

// Calls cuptiFinalize after a recording, which alone takes CUPTI out of the driver's launch path.
//
// The call may wait for running kernels, and those may wait for a peer. The agent never synchronises, so it knows that
// none runs only when the job's own cuCtxSynchronize returns. That thread makes the call. No other thread is held back
// meanwhile: one that waits in a callback crashes when CUPTI goes.
class Detacher {
 public:
  static constexpr size_t kCallbackIds = 2048;

  explicit Detacher(const Api& api) : api_(api) {}

  // Looks out for obstacles from now on. The callbacks of launches and copies must be on, and are left so.
  absl::Status Watch(CUpti_SubscriberHandle subscriber);
  // Lets the job's next fit synchronisation make the call. Records must be off and flushed.
  void Arm();
  // Takes Arm back, or waits for a call that has begun. Returns whether CUPTI has been detached since Arm.
  bool Disarm();
  bool detached() const { return state_ == State::kDetached; }

  // Rules the call out for the life of the process. The first reason stands.
  void Forbid(const char* reason);
  const char* obstacle() const { return obstacle_; }

  // On the job's threads. CUPTI may be gone when this returns.
  void OnCall(CUpti_CallbackId id, const CUpti_CallbackData& call) {
    if (watching_.load(std::memory_order_relaxed)) [[unlikely]]
      Observe(id, call);
  }
  // Call this with the subscription's end.
  void StopWatching() { watching_ = false; }

 private:
  enum class State : uint8_t { kIdle, kArmed, kCalling, kDetached };
  enum class Role : uint8_t { kOther, kQuery, kLaunch, kGraph, kContextSynchronize };

  void Observe(CUpti_CallbackId id, const CUpti_CallbackData& call);
  void DetachIfAlone(uint32_t changes);
  void CountCallsAfresh();
  bool EnableOtherCallbacks(bool enable);

  std::atomic<bool> watching_{false};  // First, since every callback reads it.
  const Api& api_;
  CUpti_SubscriberHandle subscriber_ = nullptr;
  std::atomic<Role> roles_[kCallbackIds]{};
  std::vector<CUpti_CallbackId> other_callbacks_;  // On only while armed, since they slow every call.
  std::atomic<State> state_{State::kIdle};
  std::atomic<const char*> obstacle_{nullptr};
  std::atomic<CUcontext> context_{nullptr};
  std::atomic<uint64_t> open_calls_{0};  // The upper half changes when they are counted afresh.
  std::atomic<uint32_t> changes_{0};     // Rises as a call that may queue work begins or ends.
  std::atomic<int64_t> settled_ns_{0};
};

}  // namespace ndtrace::cupti
