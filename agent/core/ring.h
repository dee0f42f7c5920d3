#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

namespace ndtrace {

// A bounded queue for many producers, who never wait, and one consumer at a time.
//
// All zeros is the empty ring, so a static one costs no memory until it is used. On lap L a slot's turn is 2L while it
// is free and 2L + 1 once it is filled.
template <typename T, size_t kCapacity>
class Ring {
  static_assert(std::is_trivially_copyable_v<T> && (kCapacity & (kCapacity - 1)) == 0);

 public:
  // Returns false if the ring is full.
  bool TryPush(const T& value) {
    uint64_t position = head_.load(std::memory_order_relaxed);
    while (true) {
      Slot& slot = slots_[position % kCapacity];
      const uint64_t turn = slot.turn.load(std::memory_order_acquire);
      if (turn < FreeTurn(position)) return false;
      if (turn > FreeTurn(position)) {
        position = head_.load(std::memory_order_relaxed);
      } else if (head_.compare_exchange_weak(position, position + 1, std::memory_order_relaxed)) {
        std::memcpy(slot.bytes, &value, sizeof value);
        slot.turn.store(turn + 1, std::memory_order_release);
        // A lap is far longer than a cache remembers, so the next producer would otherwise wait for memory.
        __builtin_prefetch(&slots_[(position + kSlotsAhead) % kCapacity], /*rw=*/1);
        return true;
      }
    }
  }

  // Drops the value, and counts it, if the ring is full.
  void Push(const T& value) {
    if (!TryPush(value)) CountDrop();
  }

  bool Pop(T& value) {
    Slot& slot = slots_[tail_ % kCapacity];
    if (slot.turn.load(std::memory_order_acquire) != FreeTurn(tail_) + 1) return false;
    std::memcpy(static_cast<void*>(&value), slot.bytes, sizeof value);
    slot.turn.store(FreeTurn(tail_) + 2, std::memory_order_release);
    ++tail_;
    return true;
  }

  // Pops at most one ring's worth, so that quick producers cannot hold the consumer for ever.
  void Drain(auto consume) {
    T value{};
    for (size_t i = 0; i < kCapacity && Pop(value); ++i) consume(value);
  }

  // Takes the page faults of the first lap on the calling thread, in place of the producers'.
  void Prefault() {
    for (size_t i = 0; i < kCapacity; i += 4096 / sizeof(Slot)) slots_[i].turn.fetch_add(0, std::memory_order_relaxed);
  }

  void CountDrop() { dropped_.fetch_add(1, std::memory_order_relaxed); }
  uint64_t TakeDropped() { return dropped_.exchange(0, std::memory_order_relaxed); }

  // For the consumer.
  bool filling_up() const { return head_.load(std::memory_order_relaxed) - tail_ >= kCapacity / 8; }

 private:
  struct Slot {
    std::atomic<uint64_t> turn{0};
    alignas(T) unsigned char bytes[sizeof(T)]{};
  };

  static constexpr size_t kSlotsAhead = 64 / sizeof(Slot) + 1;

  static uint64_t FreeTurn(uint64_t position) { return position / kCapacity * 2; }

  alignas(64) std::atomic<uint64_t> head_{0};
  std::atomic<uint64_t> dropped_{0};
  alignas(64) uint64_t tail_ = 0;
  alignas(64) Slot slots_[kCapacity]{};
};

}  // namespace ndtrace
