#pragma once

#include <sys/uio.h>
#include <unistd.h>

#include <cstdint>

namespace ndtrace {

// Copies from this process's own memory through the kernel, which gives an error where a plain read would fault.
inline bool ReadOwnMemory(uintptr_t address, void* into, size_t size) {
  const iovec local{into, size};
  const iovec remote{reinterpret_cast<void*>(address), size};
  return process_vm_readv(getpid(), &local, 1, &remote, 1, 0) == static_cast<ssize_t>(size);
}

}  // namespace ndtrace
