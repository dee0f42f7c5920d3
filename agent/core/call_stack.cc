#include "agent/core/call_stack.h"

#include <dlfcn.h>
#include <unwind.h>

#include <cstring>
#include <vector>

#include "agent/core/journal.h"
#include "base/clock.h"

namespace ndtrace {

void RecordCallStack(uint32_t group) {
  CallStack stack{.time_ns = MonotonicNs(), .group = group};
  _Unwind_Backtrace(
      [](_Unwind_Context* context, void* argument) {
        CallStack& stack = *static_cast<CallStack*>(argument);
        stack.frames[stack.depth++] = _Unwind_GetIP(context);
        return stack.depth == CallStack::kMaxFrames ? _URC_END_OF_STACK : _URC_NO_REASON;
      },
      &stack);
  journal.call_stacks.TryPush(stack);  // One that does not fit is reported as "barrier or scalar".
}

CallStackResolver::Frame CallStackResolver::Classify(uintptr_t address) {
  const auto [frame, is_new] = frames_.try_emplace(address, Frame::kOther);
  Dl_info info{};
  if (is_new && dladdr(reinterpret_cast<void*>(address - 1), &info) != 0 && info.dli_sname != nullptr) {
    if (std::strstr(info.dli_sname, "16ProcessGroupNCCL") != nullptr) frame->second = Frame::kProcessGroup;
    if (std::strstr(info.dli_sname, "16ProcessGroupNCCL7barrier") != nullptr) frame->second = Frame::kBarrier;
  }
  return frame->second;
}

void CallStackResolver::Resolve(Outbox& outbox) {
  // A stack that was cut off this close to the process group's frames may have lost the barrier's.
  constexpr int kFramesPastProcessGroup = 4;
  std::vector<CallSite> sites;
  journal.call_stacks.Drain([&](const CallStack& stack) {
    bool barrier = false;
    int outermost = -1;
    for (int i = 0; i < stack.depth; ++i) {
      const Frame frame = Classify(stack.frames[i]);
      if (frame != Frame::kOther) outermost = i;
      barrier |= frame == Frame::kBarrier;
    }
    if (barrier || (outermost >= 0 && outermost + kFramesPastProcessGroup < CallStack::kMaxFrames)) {
      sites.push_back({.time_ns = stack.time_ns, .group = stack.group, .barrier = barrier});
    }
  });
  if (sites.empty()) return;
  pb::Records records;
  EncodeRows(sites, *records.mutable_ledger()->mutable_call_sites());
  outbox.Push(std::move(records));
}

}  // namespace ndtrace
