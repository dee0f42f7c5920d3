#include "agent/stacks/python_layout.h"

#include <array>
#include <cstring>

#include "absl/strings/str_cat.h"

namespace ndtrace::stacks {
namespace {

// These are offsetof in CPython's internal headers, on 64-bit Linux.
constexpr PythonLayout kPython310 = {.minor = 10,
                                     .interpreters_head = 32,
                                     .next_interpreter = 0,
                                     .threads_head = 8,
                                     .gc_collecting = 816,
                                     .gil_last_holder = 360,
                                     .gil_locked = 368,
                                     .next_thread = 8,
                                     .thread_id = 176,
                                     .current_frame = 24,
                                     .previous = 24,
                                     .executable = 32,
                                     .instruction = 96,
                                     .filename = 104,
                                     .name = 112,
                                     .linetable = 120,
                                     .firstlineno = 40,
                                     .ascii_bytes = 48,
                                     .compact_bytes = 72};
constexpr PythonLayout kPython311 = {.minor = 11,
                                     .interpreters_head = 40,
                                     .next_interpreter = 0,
                                     .threads_head = 16,
                                     .gc_collecting = 848,
                                     .gil_last_holder = 368,
                                     .gil_locked = 376,
                                     .next_thread = 8,
                                     .thread_id = 152,
                                     .current_frame = 8,
                                     .cframe = 56,
                                     .previous = 48,
                                     .executable = 32,
                                     .instruction = 56,
                                     .owner = 69,
                                     .filename = 112,
                                     .name = 128,
                                     .linetable = 136,
                                     .firstlineno = 72,
                                     .code_adaptive = 184,
                                     .ascii_bytes = 48,
                                     .compact_bytes = 72};
constexpr PythonLayout kPython312 = {.minor = 12,
                                     .interpreters_head = 40,
                                     .next_interpreter = 0,
                                     .threads_head = 72,
                                     .gc_collecting = 312,
                                     .gil_last_holder = 1048,
                                     .gil_locked = 1056,
                                     .next_thread = 8,
                                     .thread_id = 136,
                                     .current_frame = 0,
                                     .cframe = 56,
                                     .previous = 8,
                                     .executable = 0,
                                     .instruction = 56,
                                     .owner = 70,
                                     .filename = 112,
                                     .name = 128,
                                     .linetable = 136,
                                     .firstlineno = 68,
                                     .code_adaptive = 192,
                                     .ascii_bytes = 40,
                                     .compact_bytes = 56};

// Where _Py_DebugOffsets has one of the layout's offsets, in 3.13 and in 3.14.
struct DebugOffset {
  uint32_t PythonLayout::*field;
  std::array<uint32_t, 2> place;
};
constexpr DebugOffset kDebugOffsets[] = {
    {&PythonLayout::interpreters_head, {40, 40}},
    {&PythonLayout::next_interpreter, {64, 64}},
    {&PythonLayout::threads_head, {72, 72}},
    {&PythonLayout::gc_collecting, {80, 88}},
    {&PythonLayout::gc_collecting, {576, 656}},  // The collector's state in the interpreter, and the flag in that.
    {&PythonLayout::gil_last_holder, {144, 152}},
    {&PythonLayout::gil_locked, {136, 144}},
    {&PythonLayout::next_thread, {168, 192}},
    {&PythonLayout::thread_id, {192, 216}},
    {&PythonLayout::current_frame, {184, 208}},
    {&PythonLayout::previous, {232, 256}},
    {&PythonLayout::executable, {240, 264}},
    {&PythonLayout::instruction, {248, 272}},
    {&PythonLayout::owner, {264, 288}},
    {&PythonLayout::filename, {280, 320}},
    {&PythonLayout::name, {296, 336}},
    {&PythonLayout::linetable, {304, 344}},
    {&PythonLayout::firstlineno, {312, 352}},
    {&PythonLayout::code_adaptive, {344, 384}},
    {&PythonLayout::ascii_bytes, {560, 640}}};
constexpr uint32_t kFreeThreadedPlace = 16;
constexpr uint64_t kLargestOffset = 1 << 20;

absl::StatusOr<PythonLayout> ReadDebugOffsets(int minor, uintptr_t runtime, Memory& memory) {
  auto unusable = absl::UnimplementedError(absl::StrCat("this Python 3.", minor, " has no usable debug offsets"));
  const auto cookie = memory.Read<std::array<char, 8>>(runtime);
  if (!cookie || std::memcmp(cookie->data(), "xdebugpy", cookie->size()) != 0) return unusable;
  if (memory.Read<uint64_t>(runtime + kFreeThreadedPlace) != 0U)
    return absl::UnimplementedError("the stacks of free-threaded Python cannot be read");
  PythonLayout layout{.minor = minor};
  for (const DebugOffset& each : kDebugOffsets) {
    const uint64_t offset = memory.Read<uint64_t>(runtime + each.place[minor - 13]).value_or(kLargestOffset);
    if (offset >= kLargestOffset) return unusable;
    layout.*each.field += offset;
  }
  layout.compact_bytes = layout.ascii_bytes + 16;  // A length and a pointer follow.
  return layout;
}

}  // namespace

absl::StatusOr<PythonLayout> LayoutOf(uint32_t version, uintptr_t runtime, Memory& memory) {
  const int major = version >> 24, minor = version >> 16 & 0xff;
  // Structures are fixed from the first release candidate on.
  const bool is_released = (version >> 4 & 0xf) >= 0xc;
  if (major != 3 || minor < 10 || minor > 14 || !is_released) {
    const std::string name = version == 0 ? "a Python before 3.10" : absl::StrCat("Python ", major, ".", minor);
    return absl::UnimplementedError(absl::StrCat("this is ", version != 0 && !is_released ? "an early build of " : "",
                                                 name, ", and stacks can be read from CPython 3.10 to 3.14"));
  }
  if (minor >= 13) return ReadDebugOffsets(minor, runtime, memory);
  return minor == 10 ? kPython310 : minor == 11 ? kPython311 : kPython312;
}

}  // namespace ndtrace::stacks
