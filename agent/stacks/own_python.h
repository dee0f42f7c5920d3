#pragma once

#include <sys/types.h>

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "agent/stacks/python_layout.h"

namespace ndtrace::stacks {

// The interpreter that this process has loaded.
struct OwnPython : Python {
  // PyGILState_GetThisThreadState and Py_IsFinalizing, which need no GIL.
  void* (*this_thread_state)() = nullptr;
  int (*is_finalizing)() = nullptr;
  uintptr_t object_begin = 0;  // Of the program or library that holds it.
};

// NotFound if the process has none. Any other error says why its stacks cannot be read.
absl::StatusOr<OwnPython> FindOwnPython();

// The same interpreter in a descendant, whether that was forked or started anew. Nothing if it runs another program.
std::optional<Python> FindPythonIn(pid_t descendant, const OwnPython& own);

// The kernel's id of a thread, from its pthread_t. 0 if it has ended.
uint32_t ThreadIdOf(uintptr_t pthread, Memory& memory);

}  // namespace ndtrace::stacks
