#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "agent/stacks/python_layout.h"

namespace ndtrace::stacks {

// A frame as it lies in memory: its code object, and how many bytes into that's instructions it is.
struct RawFrame {
  uintptr_t code = 0;
  int64_t offset = 0;

  bool operator==(const RawFrame&) const = default;
  template <typename Hash>
  friend Hash AbslHashValue(Hash hash, const RawFrame& frame) {
    return Hash::combine(std::move(hash), frame.code, frame.offset);
  }
};

// Fills `frames` with a thread's innermost ones. If there are more, the last is all zeros. Returns how many it filled,
// or nothing if a read failed. `memory` needs only the Read<T> of Memory.
std::optional<size_t> WalkFrames(const PythonLayout& layout, uintptr_t thread_state, auto& memory,
                                 std::span<RawFrame> frames) {
  bool failed = false;
  const auto read = [&]<typename T>(uintptr_t address, T /*type*/) {
    const std::optional<T> value = memory.template Read<T>(address);
    failed |= !value;
    return value.value_or(0);
  };
  const uintptr_t holder = layout.cframe != 0 ? read(thread_state + layout.cframe, uintptr_t{}) : thread_state;
  uintptr_t frame = holder != 0 ? read(holder + layout.current_frame, uintptr_t{}) : 0;
  size_t count = 0;
  // At most every other frame is one of C's. The bound ends a cycle, which frames that changed meanwhile can make.
  for (size_t steps = 0; frame != 0 && !failed; frame = read(frame + layout.previous, uintptr_t{})) {
    if (++steps > 2 * frames.size() + 2) return std::nullopt;
    if (layout.minor >= 12 && read(frame + layout.owner, uint8_t{}) >= PythonLayout::kFirstOwnerInC) continue;
    if (count == frames.size()) {
      frames.back() = {};
      break;
    }
    // From 3.14, the low bits are tags.
    const uintptr_t code = read(frame + layout.executable, uintptr_t{}) & ~uintptr_t{3};
    failed |= code == 0;
    frames[count++] = {code, layout.minor == 10 ? 2 * int64_t{read(frame + layout.instruction, int32_t{})}
                                                : static_cast<int64_t>(read(frame + layout.instruction, uintptr_t{}) -
                                                                       code - layout.code_adaptive)};
  }
  return failed ? std::nullopt : std::optional(count);
}

}  // namespace ndtrace::stacks
