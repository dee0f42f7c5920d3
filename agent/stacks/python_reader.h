#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "agent/stacks/frame_walk.h"
#include "proto/stack_table.h"

namespace ndtrace::stacks {

struct PythonThread {
  uintptr_t state = 0;    // Its PyThreadState.
  uintptr_t pthread = 0;  // Its pthread_t.
  bool holds_gil = false;
  bool collecting = false;  // Its interpreter's garbage collector is running, on the thread that holds the GIL.
};

// Reads a running interpreter's threads and stacks without its help. Whatever the memory holds, it neither faults nor
// takes unbounded time. It follows only pointers to frames, code objects and their names, so it sees no value.
//
// Code objects are remembered by address, which another can come to have, so a reader should not live long.
class PythonReader {
 public:
  static constexpr size_t kMaxDepth = 256;

  // Stacks are added to `table`.
  PythonReader(const Python& python, Memory& memory, StackTable& table)
      : python_(python), memory_(memory), table_(table) {}

  std::vector<PythonThread> Threads();
  // Nothing if the frames kept changing while they were read.
  std::optional<uint32_t> StackOf(const PythonThread& thread, int tries);
  // Nothing if some frame's code object is gone.
  std::optional<uint32_t> Resolve(std::span<const RawFrame> innermost_first);

 private:
  struct Code {
    std::string name;
    std::string file;
    std::string line_table;
    int first_line = 0;
  };

  const Code* CodeAt(uintptr_t address);
  std::optional<std::string> ReadText(uintptr_t object);
  std::optional<std::string> ReadBytes(uintptr_t object);
  uintptr_t ReadPointer(uintptr_t address) { return memory_.Read<uintptr_t>(address).value_or(0); }

  const Python& python_;
  Memory& memory_;
  StackTable& table_;
  absl::flat_hash_map<uintptr_t, Code> codes_;
  size_t code_bytes_ = 0;
  absl::flat_hash_map<std::pair<uint32_t, RawFrame>, uint32_t> stacks_;  // By caller and innermost frame.
};

}  // namespace ndtrace::stacks
