#include "agent/cupti/detacher.h"

#include <chrono>
#include <string_view>
#include <thread>

#include "absl/strings/match.h"
#include "agent/core/driver.h"
#include "agent/cupti/launch_watcher.h"
#include "agent/cupti/subscribers.h"
#include "base/clock.h"
#include "base/status.h"

namespace ndtrace::cupti {
namespace {

// This lets calls return that began before their callbacks were on.
constexpr int64_t kUnseenCallsNs = 100 * kMillisecond;
constexpr uint64_t kLowerHalf = 0xffff'ffff;

constexpr char kUsesGraphs[] = "the process uses CUDA graphs, and their next replay would kill it";
constexpr char kSeveralContexts[] = "the process has several CUDA contexts, which are never known to be idle together";
constexpr char kCuptiRefused[] = "CUPTI refused a call";

}  // namespace

absl::Status Detacher::Watch(CUpti_SubscriberHandle subscriber) {
  subscriber_ = subscriber;
  other_callbacks_.clear();
  context_ = nullptr;
  watching_ = true;
  for (CUpti_CallbackId id = 1; id < kCallbackIds; ++id) {
    const char* name = nullptr;
    if (api_.GetCallbackName(CUPTI_CB_DOMAIN_DRIVER_API, id, &name) != CUPTI_SUCCESS || name == nullptr) continue;
    const std::string_view function = name;
    if (function.starts_with("cuGraph") && !function.starts_with("cuGraphics")) {
      roles_[id] = Role::kGraph;
      NDT_RETURN_IF_ERROR(
          api_.Check(api_.EnableCallback(1, subscriber_, CUPTI_CB_DOMAIN_DRIVER_API, id), "cuptiEnableCallback"));
    } else if (KindOfCall(function) != LaunchKind::kNone) {
      roles_[id] = Role::kLaunch;
    } else {
      const bool asks = absl::StrContains(name, "Query") || absl::StrContains(name, "Get");
      roles_[id] = function.starts_with("cuCtxSynchronize") ? Role::kContextSynchronize
                   : asks                                   ? Role::kQuery
                                                            : Role::kOther;
      other_callbacks_.push_back(id);
    }
  }
  return absl::OkStatus();
}

void Detacher::Arm() {
  if (CountPrimaryContexts() > 1) Forbid(kSeveralContexts);
  if (obstacle() != nullptr) return;
  CountCallsAfresh();
  state_ = State::kArmed;
}

bool Detacher::Disarm() {
  State state = State::kArmed;
  while (!state_.compare_exchange_strong(state, State::kIdle)) {
    if (state == State::kCalling) {
      std::this_thread::sleep_for(std::chrono::microseconds(200));
      state = State::kArmed;
    }
  }
  if (state == State::kArmed) EnableOtherCallbacks(false);
  return state == State::kDetached;
}

void Detacher::Forbid(const char* reason) {
  const char* none = nullptr;
  obstacle_.compare_exchange_strong(none, reason);
}

bool Detacher::EnableOtherCallbacks(bool enable) {
  bool all = true;
  for (const CUpti_CallbackId id : other_callbacks_) {
    all &= api_.EnableCallback(enable ? 1 : 0, subscriber_, CUPTI_CB_DOMAIN_DRIVER_API, id) == CUPTI_SUCCESS;
  }
  return all;
}

// A call whose callback went off while it was open is never seen to end.
void Detacher::CountCallsAfresh() {
  open_calls_ = (open_calls_ | kLowerHalf) + 1;
  if (!EnableOtherCallbacks(true)) Forbid(kCuptiRefused);
  settled_ns_ = MonotonicNs() + kUnseenCallsNs;
}

void Detacher::Observe(CUpti_CallbackId id, const CUpti_CallbackData& call) {
  const Role role = roles_[id].load(std::memory_order_relaxed);
  if (role == Role::kGraph) Forbid(kUsesGraphs);
  if (RefusedSubscribers() > 0) Forbid(kOtherProfiler);
  if ((role == Role::kLaunch || role == Role::kContextSynchronize) && call.context != nullptr) {
    CUcontext first = nullptr;
    if (context_ != call.context && !context_.compare_exchange_strong(first, call.context) && first != call.context)
      Forbid(kSeveralContexts);
  }
  if (role != Role::kQuery && role != Role::kContextSynchronize) ++changes_;

  // CUPTI keeps this word from a call's entry to its exit.
  if (call.callbackSite == CUPTI_API_ENTER) {
    *call.correlationData = (open_calls_++ & ~kLowerHalf) | changes_;
    return;
  }
  const uint64_t at_entry = *call.correlationData;
  const auto is_counted = [&](uint64_t open) { return (open & ~kLowerHalf) == (at_entry & ~kLowerHalf); };
  if (role == Role::kContextSynchronize && is_counted(open_calls_) &&
      *static_cast<const CUresult*>(call.functionReturnValue) == CUDA_SUCCESS) {
    DetachIfAlone(at_entry & kLowerHalf);
  }
  for (uint64_t open = open_calls_; is_counted(open) && (open & kLowerHalf) > 0;) {
    if (open_calls_.compare_exchange_weak(open, open - 1)) break;
  }
}

void Detacher::DetachIfAlone(uint32_t changes) {
  const auto alone = [&] { return (open_calls_ & kLowerHalf) == 1 && changes_ == changes && obstacle() == nullptr; };
  State armed = State::kArmed;
  if (MonotonicNs() < settled_ns_ || !alone() || !state_.compare_exchange_strong(armed, State::kCalling)) return;
  // Threads that poll, such as PyTorch's watchdog, must not come into a callback during the call.
  if (!EnableOtherCallbacks(false) || !alone()) {
    CountCallsAfresh();
    state_ = State::kArmed;
  } else if (api_.Finalize() == CUPTI_SUCCESS) {
    watching_ = false;
    state_ = State::kDetached;
  } else {
    Forbid(kCuptiRefused);
    state_ = State::kArmed;
  }
}

}  // namespace ndtrace::cupti
