// For stack_churn.py: samples every Python thread of the calling process, as the agent does but without a pause.

#include <unistd.h>

#include <cstdint>

#include "agent/stacks/own_python.h"
#include "agent/stacks/python_reader.h"

// Returns how many stacks it read, or -1 if this Python has none.
extern "C" [[gnu::visibility("default")]] int64_t SampleOwnStacks(int64_t samples) {
  constexpr int64_t kSamplesOfAReader = 50;
  const absl::StatusOr<ndtrace::stacks::OwnPython> python = ndtrace::stacks::FindOwnPython();
  if (!python.ok()) return -1;
  ndtrace::stacks::ProcessMemory memory(getpid());
  int64_t stacks = 0;
  for (int64_t done = 0; done < samples;) {
    ndtrace::StackTable table;
    ndtrace::stacks::PythonReader reader(*python, memory, table);
    do {
      memory.Refresh();
      for (const ndtrace::stacks::PythonThread& thread : reader.Threads()) {
        if (ndtrace::stacks::ThreadIdOf(thread.pthread, memory) != 0)
          stacks += reader.StackOf(thread, 2).value_or(0) != 0;
      }
    } while (++done < samples && done % kSamplesOfAReader != 0);
  }
  return stacks;
}
