#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "agent/stacks/memory.h"

namespace ndtrace::stacks {

// Where CPython keeps what leads to its threads' frames: offsets within its structures, named after its own fields.
struct PythonLayout {
  int minor = 0;  // Of Python 3.

  // _PyRuntimeState.
  uint32_t interpreters_head = 0;
  // PyInterpreterState. Before 3.12, the two of the GIL are in _PyRuntimeState.
  uint32_t next_interpreter = 0;
  uint32_t threads_head = 0;
  uint32_t gc_collecting = 0;
  uint32_t gil_last_holder = 0;
  uint32_t gil_locked = 0;
  // PyThreadState.
  uint32_t next_thread = 0;
  uint32_t thread_id = 0;
  uint32_t current_frame = 0;  // In 3.11 and 3.12, this is in the _PyCFrame that `cframe` points to.
  uint32_t cframe = 0;
  // _PyInterpreterFrame or, in 3.10, PyFrameObject.
  uint32_t previous = 0;
  uint32_t executable = 0;
  uint32_t instruction = 0;  // A pointer into the code object or, in 3.10, the index f_lasti.
  uint32_t owner = 0;
  // PyCodeObject.
  uint32_t filename = 0;
  uint32_t name = 0;  // The qualified name, from 3.11.
  uint32_t linetable = 0;
  uint32_t firstlineno = 0;
  uint32_t code_adaptive = 0;
  // The sizes of PyASCIIObject and PyCompactUnicodeObject.
  uint32_t ascii_bytes = 0;
  uint32_t compact_bytes = 0;

  // These have been the same in every version.
  static constexpr uint32_t kObjectType = 8, kObjectSize = 16, kBytesData = 32, kUnicodeLength = 16, kUnicodeState = 32;
  // From 3.12, a frame with this owner or a later one marks where C called Python, and has no code of its own.
  static constexpr uint8_t kFirstOwnerInC = 3;
};

// An interpreter in some process's memory.
struct Python {
  PythonLayout layout;
  uintptr_t runtime = 0;    // _PyRuntime.
  uintptr_t code_type = 0;  // PyCode_Type.
};

// `version` is PY_VERSION_HEX. From 3.13 on, the layout is read from the debug offsets at the start of `runtime`. The
// error says why there are no stacks for this Python.
absl::StatusOr<PythonLayout> LayoutOf(uint32_t version, uintptr_t runtime, Memory& memory);

}  // namespace ndtrace::stacks
