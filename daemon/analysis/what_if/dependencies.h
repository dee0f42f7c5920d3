#pragma once

// Infers what each of a rank's tasks waited for. A capture has streams and launches, but no events or synchronisations.

#include <cstdint>
#include <span>

#include "daemon/analysis/what_if/tasks.h"

namespace ndtrace {

// What was seen of a task, beyond its durations.
struct TaskRecord {
  int64_t launch_ns = 0;
  int64_t start_ns = 0;
  int64_t end_ns = 0;
  int64_t starved_ns = 0;  // How long the GPU waited for launches between those two.
  uint32_t kernels = 0;    // How many the host launched from this launch to the next task's.
  uint32_t stream = 0;
  bool copies_to_host = false;
  bool beside_compute = false;  // Compute on a side stream, which ran beside that launched before it.
  bool fused = false;           // It is the second half of the send and receive before it.
};

// Both complete `rank`, whose tasks have their work and operations. `records` goes by task.
void InferDependencies(std::span<const TaskRecord> records, RankTasks& rank);
// For a source without kernels or true times: each task follows the one recorded before it.
void ChainAsRecorded(std::span<const TaskRecord> records, RankTasks& rank);

}  // namespace ndtrace
