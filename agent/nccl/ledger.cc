#include "agent/nccl/ledger.h"

#include <cstring>
#include <new>
#include <string_view>

#include "agent/core/call_stack.h"
#include "agent/core/driver.h"
#include "agent/core/environment.h"
#include "agent/core/journal.h"
#include "base/clock.h"
#include "base/limits.h"

namespace ndtrace::nccl {
namespace {

constexpr int kMaxPendingCalls = 8;

struct ThreadEvents {
  uint32_t launching_communicator = 0;
  bool just_launched = false;  // Between a plan's launch and its beginning, on v5.

  uint32_t plan = 0;
  bool plan_launched_here = false;
  JobThread::LastKernel plan_kernel;

  // Calls of the open group for which no plan has appeared.
  int pending_count = 0;
  Operation pending[kMaxPendingCalls];
};

constinit thread_local ThreadEvents thread_events;
constinit std::atomic<uint32_t> communicator_count{0};
constinit std::atomic<uint32_t> group_count{0};
constinit std::atomic<uint32_t> plan_count{0};

bool Recording() { return journal.epoch.load(std::memory_order_relaxed) != 0; }

template <typename T>
T Next(std::atomic<T>& counter) {
  return counter.fetch_add(1, std::memory_order_relaxed);
}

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

Operation Describe(uint32_t communicator, EventHandle handle, const Task& task) {
  Operation operation{.time_ns = MonotonicNs(), .communicator = communicator};
  operation.function = IndexOf(kFunctions, task.function);
  operation.flags = handle.autograd ? pb::OPERATION_AUTOGRAD : 0;
  operation.element_bytes = ElementBytes(task.datatype);
  operation.bytes = task.count * operation.element_bytes;
  operation.peer = NeedsEveryRank(operation.function) ? -1 : task.peer;
  operation.algorithm = IndexOf(kAlgorithms, task.algorithm);
  operation.protocol = IndexOf(kProtocols, task.protocol);
  operation.thread = ThisThread().id;
  operation.group = handle.group;
  operation.graph_place = handle.graph_place;
  return operation;
}

JobThread::LastKernel LastKernelOf(const JobThread& thread) {
  const JobThread::LastKernel kernel = thread.last_kernel;
  return kernel.epoch == journal.epoch.load(std::memory_order_relaxed) ? kernel : JobThread::LastKernel{};
}

void RecordStackIfScalar(uint8_t function, const Task& task, uint32_t group) {
  if (function == pb::FUNCTION_ALL_REDUCE && task.count == 1 && Recording()) RecordCallStack(group);
}

}  // namespace

Communicator* Communicator::Create(int size) {
  std::unique_ptr<Communicator> communicator(new (std::nothrow) Communicator);
  if (!communicator || size < 0 || size > kMaxRanks) return nullptr;
  communicator->peers_.reset(static_cast<PeerCounts*>(std::calloc(size > 0 ? size : kMaxRanks, sizeof(PeerCounts))));
  if (!communicator->peers_) return nullptr;
  communicator->id_ = Next(communicator_count) + 1;
  communicator->size_ = size;
  communicator->device_ = CurrentDevice();
  const LauncherRank launcher = ReadLauncherRank();
  communicator->global_rank_ = launcher.rank;
  communicator->world_size_ = launcher.world_size;
  return communicator.release();
}

void Communicator::Announce(uint64_t hash, int rank, const char* name) {
  if (announced_.load(std::memory_order_relaxed) || rank < 0 || rank >= kMaxRanks) return;
  CommunicatorInfo note{id_, hash, rank, size_, device_, global_rank_, world_size_, {}};
  if (name != nullptr) std::memcpy(note.name, name, strnlen(name, sizeof note.name));
  announced_.store(journal.communicators.TryPush(note), std::memory_order_relaxed);
}

EventHandle Communicator::BeginGroupCall() {
  JobThread& thread = ThisThread();
  thread.last_kernel = {};
  thread_events.pending_count = 0;
  return {.group = Next(group_count) + 1, .autograd = thread.autograd, .ends_group_call = true};
}

EventHandle Communicator::CollectiveCall(EventHandle group, const Task& task, bool captured) {
  EventHandle handle = PointToPointCall(group, captured);
  if (captured) handle.graph_place = Next(captured_calls_) + 1;
  const uint8_t function = IndexOf(kFunctions, task.function);
  const uint64_t sequence = captured ? 0 : Next(calls_[function]);
  if (!Recording() || size_ == 1) return handle;

  RecordStackIfScalar(function, task, handle.group);
  ThreadEvents& events = thread_events;
  if (events.pending_count < kMaxPendingCalls) {
    Operation& operation = events.pending[events.pending_count++] = Describe(id_, handle, task);
    operation.flags |= pb::OPERATION_CALL_ONLY | (captured ? pb::OPERATION_CAPTURED : 0);
    operation.sequence = sequence;
  }
  return handle;
}

EventHandle Communicator::PointToPointCall(EventHandle group, bool captured) {
  return {.group = group.group, .captured = captured, .autograd = group.autograd};
}

EventHandle Communicator::BeginPlanLaunch(EventHandle group) {
  ThisThread().last_kernel = {};
  thread_events.launching_communicator = id_;
  thread_events.pending_count = 0;
  return {.group = group.group, .ends_plan_launch = true};
}

EventHandle Communicator::BeginPlan() {
  ThreadEvents& events = thread_events;
  JobThread& thread = ThisThread();
  events.plan = Next(plan_count) + 1;
  events.plan_launched_here = std::exchange(events.just_launched, false);
  events.plan_kernel = LastKernelOf(thread);
  thread.last_kernel = {};
  return {.group = events.plan, .captured = events.plan_kernel.captured, .autograd = thread.autograd};
}

void Communicator::AddOperation(EventHandle handle, const Task& task, bool calls_are_reported) {
  const ThreadEvents& events = thread_events;
  Operation operation = Describe(id_, handle, task);
  operation.plan = events.plan;
  operation.correlation = events.plan_kernel.correlation;

  Lane lane = kPlain;
  if (handle.captured) {
    lane = events.plan_launched_here || !calls_are_reported ? kCaptured : kReplayed;
    operation.flags |= lane == kCaptured ? pb::OPERATION_CAPTURED : pb::OPERATION_REPLAYED;
  }
  if (!IsPointToPoint(operation.function)) {
    // NCCL's own number stands still for graphs.
    operation.sequence = lane == kPlain ? task.sequence : Next(collectives_[lane][operation.function]);
  } else if (task.peer >= 0 && task.peer < (size_ > 0 ? size_ : kMaxRanks)) {
    PeerCounts& peer = peers_[task.peer];
    operation.sequence = Next(operation.function == pb::FUNCTION_SEND ? peer.sends[lane] : peer.receives[lane]);
  }
  if (!calls_are_reported) RecordStackIfScalar(operation.function, task, handle.group);
  journal.operations.Push(operation);
}

void Communicator::End(EventHandle handle) {
  if (!handle.ends_plan_launch && !handle.ends_group_call) return;
  ThreadEvents& events = thread_events;
  events.just_launched = handle.ends_plan_launch;
  const int pending_count = std::exchange(events.pending_count, 0);
  if (!Recording()) return;
  const uint32_t correlation = LastKernelOf(ThisThread()).correlation;
  if (correlation == 0) return;
  if (handle.ends_plan_launch) {
    journal.plan_launches.Push({MonotonicNs(), events.launching_communicator, handle.group, correlation});
    return;
  }
  // A kernel with no plan: symmetric kernels (2.27 on) and broadcasts (2.29 on) are reported only as calls.
  const uint32_t plan = pending_count > 0 ? Next(plan_count) + 1 : 0;
  for (Operation& operation : std::span(events.pending, pending_count)) {
    operation.plan = plan;
    operation.correlation = correlation;
    journal.operations.Push(operation);
  }
}

}  // namespace ndtrace::nccl
