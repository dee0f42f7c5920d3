#pragma once

#include <sys/types.h>

#include <array>
#include <cstdint>
#include <memory>
#include <optional>

#include "absl/container/flat_hash_map.h"

namespace ndtrace::stacks {

// Memory that may change or vanish at any moment.
class Memory {
 public:
  virtual ~Memory() = default;

  virtual bool Read(uintptr_t address, void* into, size_t size) = 0;
  // Makes later reads see the memory as it is then.
  virtual void Refresh() {}

  template <typename T>
  std::optional<T> Read(uintptr_t address) {
    T value{};
    return Read(address, &value, sizeof value) ? std::optional(value) : std::nullopt;
  }
};

// A process's memory, copied by the kernel, which gives an error where a plain read would fault. It stops nothing
// there. Pages are kept until Refresh: that saves calls, and frames that share a page are from the same instant.
class ProcessMemory final : public Memory {
 public:
  explicit ProcessMemory(pid_t pid) : pid_(pid) {}

  bool Read(uintptr_t address, void* into, size_t size) override;
  void Refresh() override { places_.clear(); }
  using Memory::Read;

 private:
  static constexpr size_t kPageBytes = 4096;  // Larger pages are multiples of this.
  static constexpr size_t kMaxPages = 64;
  using Page = std::array<char, kPageBytes>;

  const Page* PageAt(uintptr_t address);

  const pid_t pid_;
  const std::unique_ptr<Page[]> pages_ = std::make_unique_for_overwrite<Page[]>(kMaxPages);
  absl::flat_hash_map<uintptr_t, size_t> places_;  // In `pages_`, by address.
};

}  // namespace ndtrace::stacks
