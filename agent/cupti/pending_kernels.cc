#include "agent/cupti/pending_kernels.h"

#include <bit>

namespace ndtrace::cupti {

void PendingKernels::Reset(bool launches_come_first) {
  launches_come_first_ = launches_come_first;
  abandoned_ = 0;
  for (std::atomic<uint64_t>& word : launched_) word.store(0, std::memory_order_relaxed);
  for (std::atomic<uint64_t>& word : delivered_) word.store(0, std::memory_order_relaxed);
}

void PendingKernels::Launched(uint32_t correlation, bool is_kernel) {
  if (launches_come_first_.load(std::memory_order_relaxed)) return Launching(correlation, is_kernel);
  // No kernel whose id is kIds / 2 away is still running, so the bits of those ids are cleared for reuse.
  const uint32_t opposite = correlation + kIds / 2;
  abandoned_ += std::popcount(Word(launched_, opposite).exchange(0) & ~Word(delivered_, opposite).exchange(0));
  if (is_kernel) Word(launched_, correlation) |= Bit(correlation);
}

void PendingKernels::Delivered(uint32_t correlation) {
  if (launches_come_first_.load(std::memory_order_relaxed)) {
    Word(launched_, correlation).fetch_and(~Bit(correlation), std::memory_order_relaxed);
  } else {
    Word(delivered_, correlation) |= Bit(correlation);
  }
}

uint64_t PendingKernels::Count() const {
  uint64_t count = abandoned_;
  for (size_t i = 0; i < kIds / 64; ++i) {
    count +=
        std::popcount(launched_[i].load(std::memory_order_relaxed) & ~delivered_[i].load(std::memory_order_relaxed));
  }
  return count;
}

}  // namespace ndtrace::cupti
