#pragma once

#include <link.h>

#include <cstdint>
#include <span>
#include <string_view>

#include "absl/functional/function_ref.h"

namespace ndtrace {

// The program or one of its shared libraries, as the loader has mapped it. Unlike dlopen and dlsym, this runs no
// constructor and leaves dlerror alone. It is valid only inside ForEachLoadedObject, where nothing can be unloaded.
class LoadedObject {
 public:
  // An entry of the global offset table (GOT), through which the object calls a function of another.
  struct Import {
    const char* name;
    void** slot;
  };

  explicit LoadedObject(const dl_phdr_info& info);

  // Empty for the program.
  std::string_view path() const { return path_; }
  std::string_view file_name() const { return path_.substr(path_.rfind('/') + 1); }
  uintptr_t begin() const { return begin_; }
  uintptr_t end() const { return end_; }
  bool Contains(const void* address) const { return reinterpret_cast<uintptr_t>(address) - begin_ < end_ - begin_; }

  // Null unless this object itself exports the symbol.
  void* FindExport(std::string_view name) const;
  void ForEachImport(absl::FunctionRef<void(const Import&)> visit) const;
  // Also writes to a slot that the loader has made read-only. The object's relocation must have ended.
  bool Write(void** slot, void* value) const;

 private:
  std::string_view path_;
  uintptr_t bias_ = 0;
  uintptr_t begin_ = UINTPTR_MAX;
  uintptr_t end_ = 0;
  std::span<const ElfW(Phdr)> segments_;
  const ElfW(Sym) * symbols_ = nullptr;
  const char* strings_ = nullptr;
  const uint32_t* gnu_hash_ = nullptr;
  const uint32_t* sysv_hash_ = nullptr;
  std::span<const ElfW(Rela)> call_relocations_;
  std::span<const ElfW(Rela)> data_relocations_;
};

// In the order of loading. The loader lets only one thread in at a time, and it may nest.
void ForEachLoadedObject(absl::FunctionRef<void(const LoadedObject&)> visit);

}  // namespace ndtrace
