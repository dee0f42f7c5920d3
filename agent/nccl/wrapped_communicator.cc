#include "agent/nccl/wrapped_communicator.h"

#include <memory>
#include <new>

#include "absl/hash/hash.h"
#include "agent/core/own_memory.h"
#include "base/limits.h"

namespace ndtrace::nccl {
namespace {

// A hash table with open addressing. A handle keeps its slot for good, since NCCL's allocator reuses addresses.
struct HandleSlot {
  std::atomic<void*> handle{nullptr};
  std::atomic<WrappedCommunicator*> communicator{nullptr};
};
constexpr size_t kHandleSlots = 2 * kMaxCommunicators;
constinit HandleSlot handle_slots[kHandleSlots];

constinit std::atomic<WrappedCommunicator*> newest_wrapped{nullptr};
constinit std::atomic<size_t> wrapped_count{0};
constinit std::atomic<int> expected_count{0};

// The table never fills, as each communicator takes at most one slot.
HandleSlot* SlotOf(void* handle, bool add) {
  for (size_t i = absl::HashOf(handle);; ++i) {
    HandleSlot& slot = handle_slots[i % kHandleSlots];
    void* found = slot.handle.load(std::memory_order_acquire);
    if (found == nullptr && !add) return nullptr;
    if ((found == nullptr && slot.handle.compare_exchange_strong(found, handle)) || found == handle) return &slot;
  }
}

WrappedCommunicator* BoundTo(void* handle) {
  const HandleSlot* slot = SlotOf(handle, /*add=*/false);
  return slot != nullptr ? slot->communicator.load(std::memory_order_acquire) : nullptr;
}

}  // namespace

WrappedCommunicator* WrappedCommunicator::Expect(const Origin& origin, void** output) {
  if (output == nullptr || origin.most_ranks <= 0 || wrapped_count++ >= kMaxCommunicators) return nullptr;
  std::unique_ptr<WrappedCommunicator> made(new (std::nothrow) WrappedCommunicator);
  if (!made || (made->ledger_ = Communicator::Create(origin.most_ranks, /*wrapped=*/true)) == nullptr) return nullptr;
  // A variable that is used again has what it is ever going to have of its earlier communicator.
  for (WrappedCommunicator* each = newest_wrapped; each != nullptr && expected_count > 0; each = each->older_) {
    if (each->output_ == output) each->Bind(BoundTo(*output) == nullptr ? *output : nullptr);
  }
  made->origin_ = origin;
  if (origin.device < 0) made->origin_.device = made->ledger_->creating_device();
  made->output_ = output;
  ++expected_count;
  made->older_ = newest_wrapped;
  while (!newest_wrapped.compare_exchange_weak(made->older_, made.get())) continue;
  return made.release();
}

void WrappedCommunicator::Returned(bool failed, bool has_handle) {
  if (failed) {
    awaits_plugin_ = false;
    StopExpecting();
  } else if (void** output = output_; has_handle && output != nullptr) {
    Bind(*output);
  }
  in_call_ = false;
}

void WrappedCommunicator::StopExpecting() {
  if (output_.exchange(nullptr) != nullptr) --expected_count;
}

void WrappedCommunicator::Bind(void* handle) {
  if (output_.exchange(nullptr) == nullptr) return;
  if (handle != nullptr) SlotOf(handle, /*add=*/true)->communicator = this;
  --expected_count;
}

void* WrappedCommunicator::ReadOutput() const {
  void** const output = output_;
  void* handle = nullptr;
  // Until NCCL's call has cleared it, the variable holds anything.
  if (output == nullptr || in_call_) return nullptr;
  return ReadOwnMemory(reinterpret_cast<uintptr_t>(output), static_cast<void*>(&handle), sizeof handle) ? handle
                                                                                                        : nullptr;
}

void WrappedCommunicator::ReadExpectedHandles() {
  if (expected_count.load(std::memory_order_relaxed) == 0) return;
  for (WrappedCommunicator* each = newest_wrapped; each != nullptr; each = each->older_) {
    if (void* handle = each->ReadOutput(); handle != nullptr && BoundTo(handle) == nullptr) each->Bind(handle);
  }
}

WrappedCommunicator* WrappedCommunicator::Find(void* handle) {
  if (WrappedCommunicator* found = BoundTo(handle)) return found;
  for (WrappedCommunicator* each = newest_wrapped; each != nullptr && expected_count > 0; each = each->older_) {
    if (handle != nullptr && each->ReadOutput() == handle) each->Bind(handle);
  }
  return BoundTo(handle);
}

void WrappedCommunicator::Forget(void* handle) {
  WrappedCommunicator* found = Find(handle);
  if (found == nullptr) return;
  found->awaits_plugin_ = false;
  SlotOf(handle, /*add=*/false)->communicator = nullptr;
}

bool WrappedCommunicator::AwaitsPlugin(int device, int plugin_rank) const {
  const auto agree = [](int ours, int theirs) { return ours < 0 || theirs < 0 || ours == theirs; };
  return awaits_plugin_ && agree(origin_.device, device) && agree(origin_.rank, plugin_rank);
}

std::optional<Communicator*> WrappedCommunicator::ClaimForPlugin(int device, int rank) {
  WrappedCommunicator* claimed = nullptr;
  for (WrappedCommunicator* each = newest_wrapped; each != nullptr; each = each->older_) {
    if (!each->AwaitsPlugin(device, rank)) continue;
    if (claimed != nullptr) {
      each->confused_with_another_ = claimed->confused_with_another_ = true;
    } else if (each->awaits_plugin_.exchange(false)) {
      claimed = each;
    }
  }
  if (claimed == nullptr) return std::nullopt;
  return claimed->confused_with_another_ ? nullptr : claimed->ledger_;
}

bool WrappedCommunicator::HasChild(uint64_t hash) const {
  for (const WrappedCommunicator* each = newest_wrapped; each != nullptr; each = each->older_) {
    if (each->origin_.parent == this && each->origin_.hash == hash) return true;
  }
  return false;
}

}  // namespace ndtrace::nccl
