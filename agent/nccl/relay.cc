#include "agent/nccl/relay.h"

#include <bit>

#include "base/limits.h"

namespace ndtrace::nccl {
namespace {

// A joined handle is this mark, which no address has, a bit for the table, and the pair's number there.
constexpr uint64_t kJoinedMark = 0xA7D5;
constexpr int kMarkShift = 48;
constexpr int kTableShift = 47;
constexpr size_t kPairsKept = size_t{1} << 16;

struct PairTable {
  struct Slot {
    std::atomic<uint64_t> handle{0};  // 0 while the others change.
    std::atomic<void*> agent{nullptr};
    std::atomic<void*> site{nullptr};
  };

  std::atomic<uint64_t> count{0};
  Slot slots[kPairsKept];
};
constinit PairTable pair_tables[2];
constinit ContextPair context_pairs[kMaxCommunicators];

}  // namespace

ContextPair* TakeContextPair() {
  for (ContextPair& pair : context_pairs) {
    if (!pair.taken.exchange(true)) return &pair;
  }
  return nullptr;
}

ContextPair* FindContextPair(void* context) {
  const uintptr_t offset = std::bit_cast<uintptr_t>(context) - std::bit_cast<uintptr_t>(&context_pairs[0]);
  return offset < sizeof context_pairs ? &context_pairs[offset / sizeof(ContextPair)] : nullptr;
}

void* JoinHandles(HandlePair pair, bool for_graph) {
  if (pair.agent == nullptr) return pair.site;
  PairTable& table = pair_tables[for_graph];
  const uint64_t number = table.count.fetch_add(1, std::memory_order_relaxed) % (uint64_t{1} << kTableShift);
  const uint64_t handle = kJoinedMark << kMarkShift | uint64_t{for_graph} << kTableShift | number;
  PairTable::Slot& slot = table.slots[number % kPairsKept];
  slot.handle.store(0, std::memory_order_relaxed);
  slot.agent.store(pair.agent, std::memory_order_release);
  slot.site.store(pair.site, std::memory_order_release);
  slot.handle.store(handle, std::memory_order_release);
  return std::bit_cast<void*>(handle);
}

HandlePair SplitHandle(void* handle) {
  const auto bits = std::bit_cast<uint64_t>(handle);
  if (bits >> kMarkShift != kJoinedMark) return {.site = handle};
  const PairTable::Slot& slot = pair_tables[bits >> kTableShift & 1].slots[bits % kPairsKept];
  const HandlePair pair{slot.agent.load(std::memory_order_acquire), slot.site.load(std::memory_order_acquire)};
  return slot.handle.load(std::memory_order_acquire) == bits ? pair : HandlePair{};
}

// Asking for an event turns its ancestors on.
bool IsReported(uint64_t type, int mask) {
  constexpr uint64_t kBelowOperations = kProxyOp | kProxyStep | kKernelChannel | kNetPlugin;
  constexpr uint64_t kCopyEngine = kCopyEngineColl | kCopyEngineSync | kCopyEngineBatch;
  switch (type) {
    case kGroupApi:
      return (mask & ~kProxyControl) != 0;
    case kCollApi:
      return (mask & (kCollApi | kColl | kBelowOperations | kCopyEngine)) != 0;
    case kP2pApi:
      return (mask & (kP2pApi | kP2p | kBelowOperations)) != 0;
    case kKernelLaunch:
      return (mask & kKernelLaunch) != 0;
    case kCopyEngineColl:
      return (mask & kCopyEngine) != 0;
    case kGroup:
      return (mask & (kGroup | kColl | kP2p | kBelowOperations)) != 0;
    case kColl:
    case kP2p:
      return (mask & (type | kBelowOperations)) != 0;
    default:
      return true;  // The agent asks for no other.
  }
}

}  // namespace ndtrace::nccl
