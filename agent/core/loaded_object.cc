#include "agent/core/loaded_object.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <exception>

namespace ndtrace {
namespace {

#ifdef __aarch64__
constexpr uint32_t kJumpSlot = R_AARCH64_JUMP_SLOT, kGlobalData = R_AARCH64_GLOB_DAT;
#else
constexpr uint32_t kJumpSlot = R_X86_64_JUMP_SLOT, kGlobalData = R_X86_64_GLOB_DAT;
#endif

uint32_t GnuHash(std::string_view name) {
  uint32_t hash = 5381;
  for (const unsigned char letter : name) hash = hash * 33 + letter;
  return hash;
}

}  // namespace

LoadedObject::LoadedObject(const dl_phdr_info& info)
    : path_(info.dlpi_name != nullptr ? info.dlpi_name : ""),
      bias_(info.dlpi_addr),
      segments_(info.dlpi_phdr, info.dlpi_phnum) {
  const ElfW(Dyn)* dynamic = nullptr;
  for (const ElfW(Phdr) & segment : segments_) {
    if (segment.p_type == PT_DYNAMIC) dynamic = reinterpret_cast<const ElfW(Dyn)*>(bias_ + segment.p_vaddr);
    if (segment.p_type != PT_LOAD) continue;
    begin_ = std::min<uintptr_t>(begin_, bias_ + segment.p_vaddr);
    end_ = std::max<uintptr_t>(end_, bias_ + segment.p_vaddr + segment.p_memsz);
  }
  const auto number = [&](int64_t tag) -> uintptr_t {
    for (const ElfW(Dyn)* entry = dynamic; entry != nullptr && entry->d_tag != DT_NULL; ++entry) {
      if (entry->d_tag == tag) return entry->d_un.d_val;
    }
    return 0;
  };
  // glibc adds the bias to these entries, unless the section is read-only, as the vDSO's is.
  const auto table = [&](int64_t tag) -> const void* {
    const uintptr_t value = number(tag);
    const auto* address = reinterpret_cast<const void*>(value < begin_ ? value + bias_ : value);
    return value != 0 && Contains(address) ? address : nullptr;
  };
  const auto relocations = [&](int64_t tag, int64_t size_tag) {
    const auto* first = static_cast<const ElfW(Rela)*>(table(tag));
    return std::span(first, first != nullptr ? number(size_tag) / sizeof *first : 0);
  };
  symbols_ = static_cast<const ElfW(Sym)*>(table(DT_SYMTAB));
  strings_ = static_cast<const char*>(table(DT_STRTAB));
  if (symbols_ == nullptr || strings_ == nullptr) return;
  gnu_hash_ = static_cast<const uint32_t*>(table(DT_GNU_HASH));
  sysv_hash_ = static_cast<const uint32_t*>(table(DT_HASH));
  call_relocations_ = relocations(DT_JMPREL, DT_PLTRELSZ);
  data_relocations_ = relocations(DT_RELA, DT_RELASZ);
  // Those that name no symbol come first, and are most of a large library's.
  data_relocations_ = data_relocations_.subspan(std::min(data_relocations_.size(), number(DT_RELACOUNT)));
}

void* LoadedObject::FindExport(std::string_view name) const {
  const auto address_of = [&](uint32_t index) {
    const ElfW(Sym)& symbol = symbols_[index];
    const bool found = symbol.st_shndx != SHN_UNDEF && name == strings_ + symbol.st_name;
    return found ? reinterpret_cast<void*>(bias_ + symbol.st_value) : nullptr;
  };
  if (gnu_hash_ != nullptr && gnu_hash_[0] != 0) {
    // Four numbers, a Bloom filter of 64-bit words, the buckets, and a hash a symbol whose lowest bit ends its chain.
    const uint32_t bucket_count = gnu_hash_[0], first_hashed = gnu_hash_[1];
    const uint32_t* buckets = gnu_hash_ + 4 + 2 * gnu_hash_[2];
    const uint32_t* hashes = buckets + bucket_count;
    for (uint32_t index = buckets[GnuHash(name) % bucket_count]; index != 0 && index >= first_hashed; ++index) {
      if (void* address = address_of(index)) return address;
      if (hashes[index - first_hashed] & 1) break;
    }
  } else if (sysv_hash_ != nullptr) {
    for (uint32_t index = 0; index < sysv_hash_[1]; ++index) {
      if (void* address = address_of(index)) return address;
    }
  }
  return nullptr;
}

void LoadedObject::ForEachImport(absl::FunctionRef<void(const Import&)> visit) const {
  for (const std::span<const ElfW(Rela)> relocations : {call_relocations_, data_relocations_}) {
    for (const ElfW(Rela) & relocation : relocations) {
      const uint32_t type = ELF64_R_TYPE(relocation.r_info);
      if (type != kJumpSlot && type != kGlobalData) continue;
      const ElfW(Sym)& symbol = symbols_[ELF64_R_SYM(relocation.r_info)];
      if (symbol.st_shndx != SHN_UNDEF) continue;
      visit({strings_ + symbol.st_name, reinterpret_cast<void**>(bias_ + relocation.r_offset)});
    }
  }
}

bool LoadedObject::Write(void** slot, void* value) const {
  const uintptr_t page_bytes = getpagesize();
  const auto page_of = [&](uintptr_t address) { return address / page_bytes * page_bytes; };
  const auto address = reinterpret_cast<uintptr_t>(slot);
  bool writable = false, read_only_after_relocation = false;
  for (const ElfW(Phdr) & segment : segments_) {
    const uintptr_t begin = bias_ + segment.p_vaddr, end = begin + segment.p_memsz;
    writable |= segment.p_type == PT_LOAD && (segment.p_flags & PF_W) && address >= begin && address < end;
    // The loader rounds both ends down.
    read_only_after_relocation |= segment.p_type == PT_GNU_RELRO && address >= page_of(begin) && address < page_of(end);
  }
  void* const page = reinterpret_cast<void*>(page_of(address));
  if (!writable || (read_only_after_relocation && mprotect(page, page_bytes, PROT_READ | PROT_WRITE) != 0))
    return false;
  std::atomic_ref(*slot).store(value, std::memory_order_release);
  if (read_only_after_relocation) mprotect(page, page_bytes, PROT_READ);
  return true;
}

void ForEachLoadedObject(absl::FunctionRef<void(const LoadedObject&)> visit) {
  struct Walk {
    decltype(visit) visit_object;
    std::exception_ptr error;
  } walk{visit};
  dl_iterate_phdr(
      [](dl_phdr_info* info, size_t /*size*/, void* argument) {
        Walk& walk = *static_cast<Walk*>(argument);
        // An exception must not unwind through the loader, which holds a lock.
        try {
          walk.visit_object(LoadedObject(*info));
        } catch (const std::exception&) {
          walk.error = std::current_exception();
        }
        return walk.error ? 1 : 0;
      },
      &walk);
  if (walk.error) std::rethrow_exception(walk.error);
}

}  // namespace ndtrace
