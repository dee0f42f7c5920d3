#pragma once

#include <mutex>
#include <optional>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "agent/core/control_state.h"
#include "agent/core/outbox.h"
#include "agent/stacks/own_python.h"
#include "agent/stacks/python_reader.h"

namespace ndtrace::stacks {

// Answers the daemon's requests for stacks and, while recording, samples the threads that launch work. It has a thread
// of its own, because reading a process's memory waits for whoever is changing its mappings.
class Sampler {
 public:
  // Without `reads_python`, threads have only their names and states.
  Sampler(ControlState& control, Outbox& outbox, bool reads_python)
      : control_(control),
        outbox_(outbox),
        python_(reads_python ? absl::NotFoundError("") : absl::CancelledError("NDTRACE_NO_STACKS is set")) {}

  // Returns when the process exits.
  void Run();
  // Sends what a recording has left, from the recorder's thread. It does not wait long for a sampler that is stuck.
  void Flush();

 private:
  // What has been read since the last message.
  struct Batch {
    Batch(const Python& python, Memory& memory) : reader(python, memory, stacks.table) {}

    Stacks stacks;
    PythonReader reader;
  };
  struct Site {
    std::vector<StackFrame> frames;  // Empty if its code was gone by the time it was read.
    int64_t read_ns = 0;
    uint32_t stack = 0;  // In the batch's table, or 0 if it is not there yet.
  };

  const absl::StatusOr<OwnPython>& FindPython();
  void Prepare(pb::Level level);
  void Answer(uint32_t request);
  // These need `mutex_`.
  void Sample(int64_t now_ns);
  void TakeCallSites();
  void Send();

  ControlState& control_;
  Outbox& outbox_;
  absl::StatusOr<OwnPython> python_;  // Constant once it is anything but NotFound.

  std::timed_mutex mutex_;
  ProcessMemory memory_{getpid()};
  std::optional<Batch> batch_;
  absl::flat_hash_map<uint64_t, Site> sites_;
  absl::flat_hash_set<uint32_t> launching_;  // Threads.
  int64_t sampled_ns_ = 0;
  int64_t sent_ns_ = 0;
  int64_t flushed_ns_ = 0;
};

}  // namespace ndtrace::stacks
