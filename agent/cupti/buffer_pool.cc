#include "agent/cupti/buffer_pool.h"

#include <sys/mman.h>

#include <bit>

namespace ndtrace::cupti {

bool BufferPool::Reserve() {
  if (memory_ != nullptr) return true;
  constexpr size_t kBytes = kBuffers * kBufferBytes;
  void* memory = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) return false;
  madvise(memory, kBytes, MADV_DONTDUMP);
  madvise(memory, kBytes, MADV_NOHUGEPAGE);
  memory_ = static_cast<uint8_t*>(memory);
  return true;
}

uint8_t* BufferPool::Acquire() {
  for (size_t word = 0; word < std::size(taken_); ++word) {
    for (uint64_t taken = taken_[word]; taken != ~uint64_t{0};) {
      const int bit = std::countr_one(taken);
      if (!taken_[word].compare_exchange_weak(taken, taken | uint64_t{1} << bit)) continue;
      touched_[word] |= uint64_t{1} << bit;
      ++in_use_;
      return memory_ + (word * 64 + bit) * kBufferBytes;
    }
  }
  return nullptr;
}

void BufferPool::Release(uint8_t* buffer) {
  const size_t index = (buffer - memory_) / kBufferBytes;
  --in_use_;
  taken_[index / 64] &= ~(uint64_t{1} << index % 64);
}

void BufferPool::Trim(size_t keep) {
  for (size_t index = keep; index < kBuffers; ++index) {
    const uint64_t bit = uint64_t{1} << index % 64;
    if ((touched_[index / 64] & bit) == 0 || (taken_[index / 64].fetch_or(bit) & bit) != 0) continue;
    madvise(memory_ + index * kBufferBytes, kBufferBytes, MADV_DONTNEED);
    touched_[index / 64] &= ~bit;
    taken_[index / 64] &= ~bit;
  }
}

}  // namespace ndtrace::cupti
