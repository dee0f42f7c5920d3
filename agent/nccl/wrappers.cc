#include "agent/nccl/wrappers.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <vector>

#include "agent/core/driver.h"
#include "agent/core/journal.h"
#include "agent/nccl/group_call.h"
#include "agent/nccl/plugin_events.h"
#include "agent/nccl/profiler_abi.h"
#include "agent/nccl/wrapped_communicator.h"
#include "base/clock.h"
#include "base/limits.h"

namespace ndtrace::nccl {
namespace {

// From nccl.h, 2.18 to 2.30. Its enumerations are passed as ints, and its handles and streams as pointers.
constexpr Result kSuccess = 0, kInProgress = 7;
constexpr int kNoColor = -1;
constexpr std::array<uint8_t, 10> kDatatypeBytes = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};  // Later ones have one byte.
struct UniqueId {
  char bytes[128];
};

template <auto kWrapper>
constinit std::atomic<decltype(kWrapper)> original{nullptr};

template <auto kWrapper>
Result CallOriginal(auto... arguments) {
  return original<kWrapper>.load(std::memory_order_acquire)(arguments...);
}

using Query = Result(void* handle, int* answer);
constinit std::atomic<Query*> query_size{nullptr}, query_rank{nullptr}, query_device{nullptr};
constinit std::atomic<bool> calls_are_source{false};
constinit thread_local int group_depth = 0;

bool Failed(Result result) { return result != kSuccess && result != kInProgress; }

// FNV-1a, since every process must get the same value.
uint64_t HashBytes(const auto&... values) {
  uint64_t hash = 0xcbf29ce484222325;
  const auto add = [&](std::span<const std::byte> bytes) {
    for (const std::byte byte : bytes) hash = (hash ^ static_cast<uint8_t>(byte)) * 0x100000001b3;
  };
  (add(std::as_bytes(std::span(&values, 1))), ...);
  return hash;
}

void Announce(WrappedCommunicator& communicator, int rank, int size, int device) {
  communicator.rank = rank;
  communicator.size = size;
  communicator.ledger().Announce(communicator.origin().hash, rank, size, device, nullptr);
}

// NCCL's queries fail the communicator if it is not ready, so this is only for calls that would do the same.
WrappedCommunicator* FindReady(void* handle) {
  WrappedCommunicator* communicator = WrappedCommunicator::Find(handle);
  if (communicator == nullptr) {
    if (handle != nullptr) journal.nccl.has_unknown_communicator.store(true, std::memory_order_relaxed);
  } else if (int rank = 0, size = 0, device = 0; !communicator->ledger().announced()) {
    if (query_rank.load()(handle, &rank) != kSuccess || query_size.load()(handle, &size) != kSuccess ||
        query_device.load()(handle, &device) != kSuccess) {
      return nullptr;
    }
    Announce(*communicator, rank, size, device);
  }
  return communicator;
}

// Communicators.

Result Create(const WrappedCommunicator::Origin& origin, void** output, absl::FunctionRef<Result()> create) {
  WrappedCommunicator* communicator = WrappedCommunicator::Expect(origin, output);
  if (communicator == nullptr) return create();
  // Before the call, which waits for the other members.
  if (origin.rank >= 0 && communicator->origin().device >= 0)
    Announce(*communicator, origin.rank, origin.most_ranks, communicator->origin().device);
  const Result result = create();
  const bool ready = result == kSuccess && group_depth == 0;
  // A child's handle is written once it is ready, and any other at once. A nonblocking split may report success early.
  const bool has_handle = !Failed(result) && (origin.parent == nullptr || (ready && *output != nullptr));
  communicator->Returned(Failed(result), has_handle);
  return result;
}

Result CommInitRank(void** output, int size, UniqueId id, int rank) {
  return Create({HashBytes(id, size), size, rank}, output,
                [&] { return CallOriginal<CommInitRank>(output, size, id, rank); });
}

Result CommInitRankConfig(void** output, int size, UniqueId id, int rank, void* config) {
  return Create({HashBytes(id, size), size, rank}, output,
                [&] { return CallOriginal<CommInitRankConfig>(output, size, id, rank, config); });
}

Result CommInitRankScalable(void** output, int size, int rank, int id_count, UniqueId* ids, void* config) {
  const auto create = [&] { return CallOriginal<CommInitRankScalable>(output, size, rank, id_count, ids, config); };
  return ids != nullptr && id_count > 0 ? Create({HashBytes(ids[0], size), size, rank}, output, create) : create();
}

Result CommInitAll(void** outputs, int size, const int* devices) {
  const uint64_t hash = HashBytes(getpid(), MonotonicNs());
  std::array<WrappedCommunicator*, kMaxDevices> made{};
  for (int rank = 0; outputs != nullptr && rank < std::min<int>(size, made.size()); ++rank) {
    made[rank] = WrappedCommunicator::Expect({hash, size, rank, devices ? devices[rank] : rank}, outputs + rank);
  }
  const Result result = CallOriginal<CommInitAll>(outputs, size, devices);
  for (WrappedCommunicator* each : made) {
    if (each == nullptr) continue;
    each->Returned(Failed(result), /*has_handle=*/true);
    if (!Failed(result)) Announce(*each, each->origin().rank, size, each->origin().device);
  }
  return result;
}

WrappedCommunicator::Origin ChildOf(const WrappedCommunicator& parent, uint64_t hash) {
  return {.hash = hash, .most_ranks = parent.origin().most_ranks, .device = parent.origin().device, .parent = &parent};
}

Result CommSplit(void* handle, int color, int key, void** output, void* config) {
  const auto split = [&] { return CallOriginal<CommSplit>(handle, color, key, output, config); };
  WrappedCommunicator* parent = WrappedCommunicator::Find(handle);
  if (parent == nullptr) return split();
  const uint64_t hash = HashBytes(parent->origin().hash, ++parent->splits, color);
  return color == kNoColor ? split() : Create(ChildOf(*parent, hash), output, split);
}

Result CommShrink(void* handle, int* excluded, int excluded_count, void** output, void* config, int flags) {
  const auto shrink = [&] { return CallOriginal<CommShrink>(handle, excluded, excluded_count, output, config, flags); };
  const WrappedCommunicator* parent = WrappedCommunicator::Find(handle);
  if (parent == nullptr || excluded == nullptr) return shrink();
  // Only those who stay call this, so it is counted among the calls that left out the same ranks.
  uint64_t hash = HashBytes(parent->origin().hash);
  for (int i = 0; i < excluded_count; ++i) hash += HashBytes(excluded[i]);
  while (parent->HasChild(hash)) hash = HashBytes(hash);
  return Create(ChildOf(*parent, hash), output, shrink);
}

Result CommGetAsyncError(void* handle, Result* error) {
  WrappedCommunicator::Find(handle);  // While the variable that got a nonblocking child's handle still exists.
  return CallOriginal<CommGetAsyncError>(handle, error);
}

Result CommDestroy(void* handle) {
  WrappedCommunicator::Forget(handle);
  return CallOriginal<CommDestroy>(handle);
}

Result CommAbort(void* handle) {
  WrappedCommunicator::Forget(handle);
  return CallOriginal<CommAbort>(handle);
}

// Groups.

Result LaunchGroup(absl::FunctionRef<Result()> launch) {
  SubmitGroupCall();
  const Result result = launch();
  EndGroupCall();
  return result;
}

Result GroupStart() {
  ++group_depth;
  return CallOriginal<GroupStart>();
}

Result GroupEnd() {
  const auto end = [] { return CallOriginal<GroupEnd>(); };
  group_depth = std::max(group_depth - 1, 0);
  if (group_depth > 0) return end();
  const Result result = LaunchGroup(end);
  if (result == kSuccess) WrappedCommunicator::ReadExpectedHandles();
  return result;
}

Result GroupSimulateEnd(void* estimate) {
  group_depth = std::max(group_depth - 1, 0);
  if (group_depth == 0) DiscardCalls(), EndGroupCall();
  return CallOriginal<GroupSimulateEnd>(estimate);
}

// Operations.

struct Arguments {
  void* handle;
  void* stream;
  size_t count;
  int datatype;
};

// Gives `add_calls` the communicator and a function that adds a call with these arguments.
Result Enqueue(const Arguments& arguments, auto add_calls, absl::FunctionRef<Result()> enqueue) {
  if (WrappedCommunicator* communicator = FindReady(arguments.handle)) {
    const size_t datatype = arguments.datatype;
    const uint8_t element_bytes = datatype < kDatatypeBytes.size() ? kDatatypeBytes[datatype] : 1;
    const bool captured = IsCapturing(arguments.stream);
    add_calls(*communicator, [&](pb::Function function, int peer) {
      AddCall(communicator->ledger(), {static_cast<uint8_t>(function), arguments.count, element_bytes, peer, captured});
    });
  }
  return group_depth > 0 ? enqueue() : LaunchGroup(enqueue);
}

Result EnqueueOne(pb::Function function, int peer, const Arguments& arguments, absl::FunctionRef<Result()> enqueue) {
  return Enqueue(
      arguments, [&](const WrappedCommunicator&, auto add) { add(function, peer); }, enqueue);
}

// NCCL 2.28 tells the plugin nothing of a collective that it leaves to the copy engines.
Result NoteIfUnreported(const Arguments& arguments, absl::FunctionRef<Result()> enqueue) {
  const uint64_t reported = CallEventCount();
  const Result result = enqueue();
  if (CallEventCount() != reported || result != kSuccess || arguments.count == 0 || journal.nccl.interface < 5)
    return result;
  if (int size = 0; query_size.load()(arguments.handle, &size) == kSuccess && size > 1) AddOperationWithoutKernel(0);
  return result;
}

// NCCL turns these into sends and receives, between all ranks or between all and the root.
Result Exchange(int sender, int receiver, const Arguments& arguments, absl::FunctionRef<Result()> enqueue) {
  if (!calls_are_source) return NoteIfUnreported(arguments, enqueue);
  const auto add_calls = [&](const WrappedCommunicator& communicator, auto add) {
    const int rank = communicator.rank, size = communicator.size;
    const auto is_exchanged = [&](int from, int to) {
      return (sender < 0 || from == sender) && (receiver < 0 || to == receiver);
    };
    for (int peer = 0; peer < size && size > 1 && arguments.count > 0; ++peer) {
      if (is_exchanged(rank, peer)) add(pb::FUNCTION_SEND, peer);
      if (is_exchanged(peer, rank)) add(pb::FUNCTION_RECV, peer);
    }
  };
  return Enqueue(arguments, add_calls, enqueue);
}

Result AllReduce(const void* from, void* to, size_t count, int datatype, int reduction, void* handle, void* stream) {
  return EnqueueOne(pb::FUNCTION_ALL_REDUCE, -1, {handle, stream, count, datatype},
                    [&] { return CallOriginal<AllReduce>(from, to, count, datatype, reduction, handle, stream); });
}

Result ReduceScatter(const void* from, void* to, size_t count, int datatype, int reduction, void* handle,
                     void* stream) {
  return EnqueueOne(pb::FUNCTION_REDUCE_SCATTER, -1, {handle, stream, count, datatype},
                    [&] { return CallOriginal<ReduceScatter>(from, to, count, datatype, reduction, handle, stream); });
}

Result AllGather(const void* from, void* to, size_t count, int datatype, void* handle, void* stream) {
  const Arguments arguments{handle, stream, count, datatype};
  const auto enqueue = [&] { return CallOriginal<AllGather>(from, to, count, datatype, handle, stream); };
  return calls_are_source ? EnqueueOne(pb::FUNCTION_ALL_GATHER, -1, arguments, enqueue)
                          : NoteIfUnreported(arguments, enqueue);
}

Result Reduce(const void* from, void* to, size_t count, int datatype, int reduction, int root, void* handle,
              void* stream) {
  return EnqueueOne(pb::FUNCTION_REDUCE, root, {handle, stream, count, datatype},
                    [&] { return CallOriginal<Reduce>(from, to, count, datatype, reduction, root, handle, stream); });
}

Result Broadcast(const void* from, void* to, size_t count, int datatype, int root, void* handle, void* stream) {
  return EnqueueOne(pb::FUNCTION_BROADCAST, root, {handle, stream, count, datatype},
                    [&] { return CallOriginal<Broadcast>(from, to, count, datatype, root, handle, stream); });
}

Result Bcast(void* buffer, size_t count, int datatype, int root, void* handle, void* stream) {
  return EnqueueOne(pb::FUNCTION_BROADCAST, root, {handle, stream, count, datatype},
                    [&] { return CallOriginal<Bcast>(buffer, count, datatype, root, handle, stream); });
}

Result Send(const void* buffer, size_t count, int datatype, int peer, void* handle, void* stream) {
  return EnqueueOne(pb::FUNCTION_SEND, peer, {handle, stream, count, datatype},
                    [&] { return CallOriginal<Send>(buffer, count, datatype, peer, handle, stream); });
}

Result Recv(void* buffer, size_t count, int datatype, int peer, void* handle, void* stream) {
  return EnqueueOne(pb::FUNCTION_RECV, peer, {handle, stream, count, datatype},
                    [&] { return CallOriginal<Recv>(buffer, count, datatype, peer, handle, stream); });
}

Result AlltoAll(const void* from, void* to, size_t count, int datatype, void* handle, void* stream) {
  return Exchange(-1, -1, {handle, stream, count, datatype},
                  [&] { return CallOriginal<AlltoAll>(from, to, count, datatype, handle, stream); });
}

Result Gather(const void* from, void* to, size_t count, int datatype, int root, void* handle, void* stream) {
  return Exchange(-1, root, {handle, stream, count, datatype},
                  [&] { return CallOriginal<Gather>(from, to, count, datatype, root, handle, stream); });
}

Result Scatter(const void* from, void* to, size_t count, int datatype, int root, void* handle, void* stream) {
  return Exchange(root, -1, {handle, stream, count, datatype},
                  [&] { return CallOriginal<Scatter>(from, to, count, datatype, root, handle, stream); });
}

// One-sided operations, from 2.29. No interface of the plugin reports them.

Result PutSignal(const void* buffer, size_t count, int datatype, int peer, void* window, size_t offset, int signal,
                 int context, unsigned flags, void* handle, void* stream) {
  AddOperationWithoutKernel(0);
  return CallOriginal<PutSignal>(buffer, count, datatype, peer, window, offset, signal, context, flags, handle, stream);
}

Result Signal(int peer, int signal, int context, unsigned flags, void* handle, void* stream) {
  AddOperationWithoutKernel(0);
  return CallOriginal<Signal>(peer, signal, context, flags, handle, stream);
}

Result WaitSignal(int count, void* signals, void* handle, void* stream) {
  AddOperationWithoutKernel(0);
  return CallOriginal<WaitSignal>(count, signals, handle, stream);
}

template <auto kWrapper>
void AddWrapper(std::string_view name, void* function, std::vector<Wrapper>& wrappers) {
  if (function == nullptr) return;
  original<kWrapper> = reinterpret_cast<decltype(kWrapper)>(function);
  wrappers.push_back({name, reinterpret_cast<void*>(kWrapper), function});
}

}  // namespace

std::span<const Wrapper> PrepareWrappers(absl::FunctionRef<void*(std::string_view)> find, int version, bool all_calls) {
  constexpr int kFirstToReportCopyEngines = 22900;
  static std::vector<Wrapper>& wrappers = *new std::vector<Wrapper>;
  query_size = reinterpret_cast<Query*>(find("ncclCommCount"));
  query_rank = reinterpret_cast<Query*>(find("ncclCommUserRank"));
  query_device = reinterpret_cast<Query*>(find("ncclCommCuDevice"));
  if (query_size == nullptr || query_rank == nullptr || query_device == nullptr) return {};
  calls_are_source = all_calls;
#define NDT_WRAP(function) AddWrapper<function>("nccl" #function, find("nccl" #function), wrappers)
  NDT_WRAP(PutSignal), NDT_WRAP(Signal), NDT_WRAP(WaitSignal);
  if (!all_calls && version >= kFirstToReportCopyEngines) return wrappers;
  NDT_WRAP(AllGather), NDT_WRAP(AlltoAll), NDT_WRAP(Gather), NDT_WRAP(Scatter);
  if (!all_calls) return wrappers;
  NDT_WRAP(AllReduce), NDT_WRAP(ReduceScatter), NDT_WRAP(Reduce), NDT_WRAP(Broadcast), NDT_WRAP(Bcast);
  NDT_WRAP(Send), NDT_WRAP(Recv), NDT_WRAP(GroupStart), NDT_WRAP(GroupEnd), NDT_WRAP(GroupSimulateEnd);
  NDT_WRAP(CommInitRank), NDT_WRAP(CommInitRankConfig), NDT_WRAP(CommInitRankScalable), NDT_WRAP(CommInitAll);
  NDT_WRAP(CommSplit), NDT_WRAP(CommShrink), NDT_WRAP(CommGetAsyncError), NDT_WRAP(CommDestroy), NDT_WRAP(CommAbort);
#undef NDT_WRAP
  return wrappers;
}

}  // namespace ndtrace::nccl
