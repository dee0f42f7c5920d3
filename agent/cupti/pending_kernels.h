#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

namespace ndtrace::cupti {

// The kernels that were launched and have no record yet, by correlation id, in constant memory. Lock-free.
class PendingKernels {
 public:
  // Ids this far apart share a bit. A kernel that is still pending then never will have a record.
  static constexpr uint32_t kIds = uint32_t{1} << 22;

  // Callbacks report a launch before its kernel's record comes. API records may report it afterwards, and twice.
  void Reset(bool launches_come_first);

  // Call this for graphs and copies too. Their records are not waited for, but may be passed to Delivered.
  void Launched(uint32_t correlation, bool is_kernel);
  // The same, for a caller that knows that launches come first.
  void Launching(uint32_t correlation, bool is_kernel) {
    const uint64_t bit = Bit(correlation);
    std::atomic<uint64_t>& word = Word(launched_, correlation);
    const uint64_t before =
        is_kernel ? word.fetch_or(bit, std::memory_order_relaxed) : word.fetch_and(~bit, std::memory_order_relaxed);
    if ((before & bit) != 0) [[unlikely]]
      ++abandoned_;
  }
  void Delivered(uint32_t correlation);

  uint64_t Count() const;

 private:
  using Bits = std::atomic<uint64_t>[kIds / 64];

  static uint64_t Bit(uint32_t correlation) { return uint64_t{1} << correlation % 64; }
  static std::atomic<uint64_t>& Word(Bits& bits, uint32_t correlation) { return bits[correlation % kIds / 64]; }

  std::atomic<bool> launches_come_first_{true};
  std::atomic<uint64_t> abandoned_{0};
  Bits launched_{};
  Bits delivered_{};  // Only where launches need not come first.
};

}  // namespace ndtrace::cupti
