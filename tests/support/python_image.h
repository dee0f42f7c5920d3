#pragma once

// A made-up CPython 3.12 in a string of bytes, for tests that damage it.

#include <cstring>
#include <string>

#include "agent/stacks/python_reader.h"

namespace ndtrace {

class PythonImage final : public stacks::Memory {
 public:
  static constexpr uintptr_t kBase = 0x10000, kCodeType = 0x777;

  // Two threads, each with `depth` frames of `train` in train.py, at line 12.
  explicit PythonImage(int depth = 3)
      : python_{stacks::LayoutOf(0x030c00f0, 0, *this).value(), Allocate(64), kCodeType} {
    const stacks::PythonLayout& layout = python_.layout;
    const uintptr_t code = Allocate(layout.code_adaptive), lines = Allocate(40),
                    interpreter = Allocate(layout.gil_locked + 8);
    Put(code, 1), Put(code + layout.kObjectType, kCodeType), Put(code + layout.firstlineno, 10, 4);
    Put(code + layout.name, Text("train")), Put(code + layout.filename, Text("train.py")),
        Put(code + layout.linetable, lines);
    // One entry without columns, for eight code units and two lines on.
    Put(lines + layout.kObjectSize, 2), Put(lines + layout.kBytesData, 0x04ef);
    Put(python_.runtime + layout.interpreters_head, interpreter);
    uintptr_t link = interpreter + layout.threads_head;
    for (int thread = 0; thread < 2; ++thread) {
      const uintptr_t state = Allocate(layout.thread_id + 8);
      uintptr_t frame_link = Allocate(8);
      Put(std::exchange(link, state + layout.next_thread), state), Put(state + layout.cframe, frame_link);
      for (int i = 0; i < depth; ++i) {
        const uintptr_t frame = Allocate(72);
        Put(std::exchange(frame_link, frame + layout.previous), frame);
        Put(frame + layout.executable, code), Put(frame + layout.instruction, code + layout.code_adaptive + 4);
      }
    }
  }

  bool Read(uintptr_t address, void* into, size_t size) override {
    if (address - kBase > bytes.size() || size > bytes.size() - (address - kBase)) return false;
    std::memcpy(into, bytes.data() + (address - kBase), size);
    return true;
  }

  // Each thread's stack, or none where it cannot be read.
  std::vector<std::vector<StackFrame>> ReadStacks() {
    StackTable table;
    stacks::PythonReader reader(python_, *this, table);
    std::vector<std::vector<StackFrame>> found;
    for (const stacks::PythonThread& thread : reader.Threads())
      found.push_back(table.Frames(reader.StackOf(thread, 1).value_or(0)));
    return found;
  }

  std::string bytes;

 private:
  uintptr_t Allocate(size_t size) {
    bytes.resize(bytes.size() + size);
    return kBase + bytes.size() - size;
  }
  void Put(uintptr_t address, uint64_t value, size_t size = 8) { std::memcpy(&bytes[address - kBase], &value, size); }
  uintptr_t Text(std::string_view text) {
    const stacks::PythonLayout& layout = python_.layout;
    const uintptr_t object = Allocate(layout.ascii_bytes + 8);
    Put(object + layout.kUnicodeLength, text.size()), Put(object + layout.kUnicodeState, 64 | 32 | 4);
    text.copy(&bytes[object + layout.ascii_bytes - kBase], 8);
    return object;
  }

  stacks::Python python_;
};

}  // namespace ndtrace
