#include "agent/nccl/plugin_events.h"

#include <unwind.h>

#include <optional>
#include <string_view>
#include <utility>

#include "agent/core/call_stack.h"
#include "agent/core/environment.h"
#include "agent/core/journal.h"
#include "agent/core/loaded_object.h"
#include "agent/nccl/group_call.h"
#include "agent/stacks/call_sites.h"
#include "base/clock.h"

namespace ndtrace::nccl {
namespace {

struct ThreadEvents {
  uint64_t call_count = 0;
  std::optional<bool> is_callback_thread;

  // During a plan's launch, from v5.
  uint32_t launching_communicator = 0;
  uint32_t suspended_group = 0;
  bool just_launched = false;  // From its end to the plan's beginning.

  uint32_t plan = 0;
  uint32_t plan_with_site = 0;
  bool plan_launched_here = false;
  JobThread::LastKernel plan_kernel;
};

constinit thread_local ThreadEvents thread_events;
constinit std::atomic<uintptr_t> driver_begin{0}, driver_end{0};
constinit std::atomic<bool> launches_block{false};

// Most names differ in their first letters, where this stops. That is quicker than measuring them.
bool Spells(const char* text, std::string_view name) {
  for (const char letter : name) {
    if (*text++ != letter) return false;
  }
  return *text == '\0';
}

template <size_t N>
uint8_t IndexOf(const std::array<std::string_view, N>& names, const char* name) {
  for (size_t i = 1; name != nullptr && i < N; ++i) {
    if (Spells(name, names[i])) return i;
  }
  return 0;
}

// Names end in their width, as in ncclBfloat16, but for ncclFloat8e4m3 and ncclFloat8e5m2. ncclUint8 comes as
// "Unknown".
uint8_t ElementBytes(const char* datatype) {
  const std::string_view name = datatype != nullptr ? datatype : "";
  return name.ends_with("64") ? 8 : name.ends_with("32") ? 4 : name.ends_with("16") ? 2 : 1;
}

Call CallOf(const Task& task, bool captured) {
  return {IndexOf(kFunctions, task.function), task.count, ElementBytes(task.datatype), task.peer, captured};
}

JobThread::LastKernel LastKernelOf(const JobThread& thread) {
  const JobThread::LastKernel kernel = thread.last_kernel;
  return kernel.epoch == journal.epoch.load(std::memory_order_relaxed) ? kernel : JobThread::LastKernel{};
}

// Whether the CUDA driver called NCCL here, to run a host function of a stream or a graph. Each thread is unwound once.
bool IsCallbackThread() {
  std::optional<bool>& known = thread_events.is_callback_thread;
  if (known) return *known;
  struct Search {
    int frames_left = 16;
    bool found = false;
  } search;
  _Unwind_Backtrace(
      [](_Unwind_Context* context, void* argument) {
        Search& search = *static_cast<Search*>(argument);
        const uintptr_t address = _Unwind_GetIP(context);
        search.found = address >= driver_begin && address < driver_end;
        return search.found || --search.frames_left == 0 ? _URC_END_OF_STACK : _URC_NO_REASON;
      },
      &search);
  return *(known = search.found);
}

// The call is in the ledger already. This adds its kernel, algorithm and protocol, which only a recording needs.
void RepeatCall(Operation operation) {
  operation.flags |= pb::OPERATION_REPEATED;
  if (Recording()) journal.operations.Push(operation);
}

void AddWrappedOperation(const Communicator& communicator, Operation operation) {
  if (ThisThread().launching_group != 0 || !IsCallbackThread()) {
    operation.group = communicator.last_group.load(std::memory_order_relaxed);
    return RepeatCall(operation);
  }
  // CUDA's thread reports replays, and also eager plans, whose calls have the launch to go by.
  if (!communicator.MayHaveBeenCaptured(operation)) return;
  operation.group = operation.plan;
  operation.flags |= pb::OPERATION_REPLAYED | pb::OPERATION_UNNUMBERED;
  journal.operations.Push(operation);
}

// Before v5, nothing tells a replay from an eager plan that CUDA's thread reports. Up to 2.26 NCCL's own count takes in
// both, on those ranks that are told of them. So from the first such plan on, that function has no numbers.
void AddOperationWithoutCall(Communicator& communicator, Operation operation, const Task& task, bool captured) {
  const uint32_t function_bit = 1U << operation.function;
  if (!launches_block && IsCallbackThread()) communicator.unnumbered_functions |= function_bit;
  if (captured) {
    operation.flags |= pb::OPERATION_CAPTURED;
    operation.sequence = communicator.NextSequence(Communicator::kCaptured, operation);
  } else if (communicator.unnumbered_functions.load(std::memory_order_relaxed) & function_bit) {
    operation.flags |= pb::OPERATION_UNNUMBERED;
  } else if (IsPointToPoint(operation.function)) {
    operation.sequence = communicator.NextSequence(Communicator::kPlain, operation);
  } else {
    operation.sequence = task.sequence;
  }
  if (operation.function == pb::FUNCTION_ALL_REDUCE && task.count == 1 && Recording()) RecordCallStack(operation.group);
  if (std::exchange(thread_events.plan_with_site, operation.plan) != operation.plan)
    stacks::RecordCallSite(pb::STACK_OPERATION, operation.group);
  journal.operations.Push(operation);
}

void AddOperationOfCallEvent(Communicator& communicator, Operation operation, bool captured) {
  Communicator::Lane lane = Communicator::kPlain;
  if (captured) {
    lane = thread_events.plan_launched_here ? Communicator::kCaptured : Communicator::kReplayed;
    operation.flags |= lane == Communicator::kCaptured ? pb::OPERATION_CAPTURED : pb::OPERATION_REPLAYED;
  }
  // The event of a send's or receive's call lacks the peer, so the ledger does not have those yet.
  const bool point_to_point = IsPointToPoint(operation.function);
  if (!point_to_point && lane != Communicator::kReplayed) return RepeatCall(operation);
  // NCCL's own number stands still for graphs.
  operation.sequence = communicator.NextSequence(lane, operation);
  // The two ends may split these differently between the lanes, by what else is in their plans.
  if (point_to_point && captured && communicator.HasCounted(Communicator::kCaptured, operation) &&
      communicator.HasCounted(Communicator::kReplayed, operation)) {
    operation.flags |= pb::OPERATION_UNNUMBERED;
  }
  journal.operations.Push(operation);
}

}  // namespace

void PrepareForEvents() {
  launches_block = NumberVariable("CUDA_LAUNCH_BLOCKING").value_or(0) != 0;
  ForEachLoadedObject([](const LoadedObject& object) {
    if (object.file_name().starts_with("libcuda.so")) driver_begin = object.begin(), driver_end = object.end();
  });
}

// Every operation of a watched job comes through these, so they are compiled without calls where that is possible.
[[gnu::flatten]] EventHandle OnGroupCall() {
  return {.group = OpenGroupCall(), .autograd = ThisThread().autograd, .ends_group_call = true};
}

[[gnu::flatten]] EventHandle OnCollectiveCall(Communicator& communicator, EventHandle group, const Task& task,
                                              bool captured) {
  EventHandle handle = OnPointToPointCall(group, captured);
  handle.graph_place = AddCall(communicator, CallOf(task, captured));
  return handle;
}

EventHandle OnPointToPointCall(EventHandle group, bool captured) {
  ++thread_events.call_count;
  return {.group = group.group, .captured = captured, .autograd = group.autograd};
}

EventHandle OnPlanLaunch(const Communicator& communicator, EventHandle group) {
  JobThread& thread = ThisThread();
  thread.last_kernel = {};
  ThreadEvents& events = LookUpOnce(thread_events);
  events.launching_communicator = communicator.id();
  events.suspended_group = std::exchange(thread.launching_group, 0);  // The event's end writes a row that says more.
  return {.group = group.group, .ends_plan_launch = true};
}

EventHandle OnPlan() {
  ThreadEvents& events = LookUpOnce(thread_events);
  JobThread& thread = ThisThread();
  events.plan = NextGroupOrPlan();
  events.plan_launched_here = std::exchange(events.just_launched, false);
  events.plan_kernel = LastKernelOf(thread);
  thread.last_kernel = {};
  return {.group = events.plan, .captured = events.plan_kernel.captured, .autograd = thread.autograd};
}

void OnOperation(Communicator& communicator, EventHandle parent, const Task& task, bool has_call_events) {
  const bool only_repeats = has_call_events && !communicator.wrapped() && !parent.captured && task.algorithm != nullptr;
  if (only_repeats && !Recording()) return;  // The most common event while watching.
  Operation operation = DescribeOperation(communicator, CallOf(task, parent.captured), parent.group);
  operation.flags = parent.autograd ? pb::OPERATION_AUTOGRAD : 0;
  operation.algorithm = IndexOf(kAlgorithms, task.algorithm);
  operation.protocol = IndexOf(kProtocols, task.protocol);
  operation.graph_place = parent.graph_place;
  operation.plan = thread_events.plan;
  operation.correlation = thread_events.plan_kernel.correlation;
  if (communicator.wrapped()) {
    AddWrappedOperation(communicator, operation);
  } else if (has_call_events) {
    AddOperationOfCallEvent(communicator, operation, parent.captured);
  } else {
    AddOperationWithoutCall(communicator, operation, task, parent.captured);
  }
}

[[gnu::flatten]] void OnEventEnd(EventHandle handle) {
  ThreadEvents& events = LookUpOnce(thread_events);
  events.just_launched = handle.ends_plan_launch;
  if (handle.ends_group_call) return EndGroupCall();
  JobThread& thread = ThisThread();
  thread.launching_group = events.suspended_group;
  const uint32_t correlation = LastKernelOf(thread).correlation;
  if (Recording() && correlation != 0)
    journal.plan_launches.Push({MonotonicNs(), events.launching_communicator, handle.group, correlation});
}

uint64_t CallEventCount() { return thread_events.call_count; }

}  // namespace ndtrace::nccl
