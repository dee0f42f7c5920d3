#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

namespace ndtrace::cupti {

// The buffers that CUPTI writes records into. Lock-free, as CUPTI asks for them on the job's threads.
//
// CUPTI holds a buffer until all its kernels have ended, so a host that runs far ahead needs many, and CUPTI
// before 12.9 crashes if it is refused one. The pool therefore reserves much address space, and hands out the lowest
// free buffer so that little of it is ever touched.
class BufferPool {
 public:
  static constexpr size_t kBufferBytes = size_t{256} << 10;
  static constexpr size_t kBuffers = 4096;

  // Returns false if the address space cannot be had.
  bool Reserve();

  // Null if all are in use.
  uint8_t* Acquire();
  void Release(uint8_t* buffer);

  bool Owns(const uint8_t* buffer) const { return buffer >= memory_ && buffer < memory_ + kBuffers * kBufferBytes; }
  size_t in_use() const { return in_use_; }

  // Gives the pages of free buffers, but for the first `keep`, back to the system.
  void Trim(size_t keep);

 private:
  uint8_t* memory_ = nullptr;
  std::atomic<uint64_t> taken_[kBuffers / 64]{};
  std::atomic<uint64_t> touched_[kBuffers / 64]{};
  std::atomic<size_t> in_use_{0};
};

}  // namespace ndtrace::cupti
