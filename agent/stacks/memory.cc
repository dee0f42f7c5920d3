#include "agent/stacks/memory.h"

#include <sys/uio.h>

#include <algorithm>
#include <cstring>

namespace ndtrace::stacks {

const ProcessMemory::Page* ProcessMemory::PageAt(uintptr_t address) {
  if (const auto found = places_.find(address); found != places_.end()) return &pages_[found->second];
  if (places_.size() == kMaxPages) places_.clear();
  const size_t place = places_.size();
  const iovec local{pages_[place].data(), kPageBytes}, remote{reinterpret_cast<void*>(address), kPageBytes};
  if (process_vm_readv(pid_, &local, 1, &remote, 1, 0) != kPageBytes) return nullptr;
  places_[address] = place;
  return &pages_[place];
}

bool ProcessMemory::Read(uintptr_t address, void* into, size_t size) {
  for (size_t done = 0; done < size;) {
    const size_t offset = (address + done) % kPageBytes, count = std::min(size - done, kPageBytes - offset);
    const Page* page = PageAt(address + done - offset);
    if (page == nullptr) return false;
    std::memcpy(static_cast<char*>(into) + done, page->data() + offset, count);
    done += count;
  }
  return true;
}

}  // namespace ndtrace::stacks
