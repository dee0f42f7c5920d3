#include "agent/nccl/group_call.h"

#include <span>
#include <utility>

#include "agent/core/call_stack.h"
#include "agent/core/journal.h"
#include "agent/stacks/call_sites.h"
#include "base/clock.h"

namespace ndtrace::nccl {
namespace {

// The calls of a longer group reach the journal before its end.
constexpr int kMaxHeldCalls = 32;

struct GroupCall {
  struct Held {
    Communicator* communicator = nullptr;
    Operation operation;
  };

  uint32_t number = 0;
  int held_count = 0;
  Held held[kMaxHeldCalls];
};

constinit thread_local GroupCall group_call;
constinit std::atomic<uint32_t> group_and_plan_count{0};

uint32_t NumberOf(GroupCall& group) {
  if (group.number != 0) return group.number;
  group.number = NextGroupOrPlan();
  if (Recording()) stacks::RecordCallSite(pb::STACK_OPERATION, group.number);
  return group.number;
}

void WriteHeldCalls(GroupCall& group) {
  for (auto& [communicator, operation] : std::span(group.held, std::exchange(group.held_count, 0))) {
    const bool captured = (operation.flags & pb::OPERATION_CAPTURED) != 0;
    operation.sequence =
        communicator->NextSequence(captured ? Communicator::kCaptured : Communicator::kPlain, operation);
    if (captured) communicator->NoteCaptured(operation);
    journal.operations.Push(operation);
  }
}

}  // namespace

uint32_t NextGroupOrPlan() {
  const uint32_t number = group_and_plan_count.fetch_add(1, std::memory_order_relaxed) + 1;
  return number != 0 ? number : NextGroupOrPlan();
}

uint32_t OpenGroupCall() { return NumberOf(LookUpOnce(group_call)); }

Operation DescribeOperation(const Communicator& communicator, const Call& call, uint32_t group) {
  const JobThread& thread = ThisThread();
  return {.time_ns = MonotonicNs(),
          .communicator = communicator.id(),
          .function = call.function,
          .flags = static_cast<uint16_t>(thread.autograd ? pb::OPERATION_AUTOGRAD : 0),
          .bytes = call.count * call.element_bytes,
          .element_bytes = call.element_bytes,
          .peer = NeedsEveryRank(call.function) || call.function == pb::FUNCTION_ALL_TO_ALL ? -1 : call.peer,
          .thread = thread.id,
          .group = group};
}

[[gnu::flatten]] uint32_t AddCall(Communicator& communicator, const Call& call) {
  const bool collective = !IsPointToPoint(call.function);
  if (collective && (call.count == 0 || communicator.has_one_rank())) return 0;  // NCCL enqueues nothing for these.
  GroupCall& group = LookUpOnce(group_call);
  if (group.held_count == kMaxHeldCalls) WriteHeldCalls(group);
  Operation operation = DescribeOperation(communicator, call, NumberOf(group));
  operation.flags |= pb::OPERATION_FROM_CALL | (call.captured ? pb::OPERATION_CAPTURED : 0);
  // NCCL moves these two as bytes.
  if (call.function == pb::FUNCTION_ALL_GATHER || call.function == pb::FUNCTION_BROADCAST) operation.element_bytes = 1;
  if (collective && call.captured) operation.graph_place = communicator.NextGraphPlace();
  group.held[group.held_count++] = {&communicator, operation};
  communicator.last_group.store(group.number, std::memory_order_relaxed);
  if (call.function == pb::FUNCTION_ALL_REDUCE && call.count == 1 && Recording()) RecordCallStack(group.number);
  return operation.graph_place;
}

void SubmitGroupCall() {
  GroupCall& group = LookUpOnce(group_call);
  WriteHeldCalls(group);
  JobThread& thread = ThisThread();
  thread.launching_group = group.number;
  thread.last_kernel = {};
}

void DiscardCalls() { group_call.held_count = 0; }

void EndGroupCall() {
  GroupCall& group = LookUpOnce(group_call);
  WriteHeldCalls(group);
  group.number = 0;
  ThisThread().launching_group = 0;
}

void AddOperationWithoutKernel(uint32_t group) {
  const int flags = pb::OPERATION_WITHOUT_KERNEL | (group != 0 ? pb::OPERATION_REPEATED : 0);
  journal.operations.Push({.time_ns = MonotonicNs(), .flags = static_cast<uint16_t>(flags), .group = group});
}

}  // namespace ndtrace::nccl
