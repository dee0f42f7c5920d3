#pragma once

// The tasks of a replay, and what each depends on.
//
// The host launches a task `host_ns` after the one before, and no sooner than `after_sync_ns` after the end of the task
// that it synchronised with. The task starts once it is launched and the tasks in `after` have ended. A transfer then
// waits for its peers. With the times as measured, this gives every launch, start and end as they were seen.

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

#include "base/clock.h"
#include "base/times.h"
#include "daemon/timeline/job/phase.h"

namespace ndtrace {

inline constexpr float kLongAgoNs = -1e30F;
// About how long an idle GPU takes from the beginning of a launch call to the kernel's start.
inline constexpr int64_t kUsualLatencyNs = 20 * kMicrosecond;

struct TaskTimes {
  float host_ns = 0;
  float after_sync_ns = kLongAgoNs;
  float latency_ns = 0;  // From its launch to its start, if nothing else holds it up.
  float gap_ns = 0;      // From the end of what it depends on to its start, likewise.
  float work_ns = 0;
  // In a run of kernels the GPU may catch up with the host. It last waited for a launch this long after the run's own
  // launch or start, whichever gives the earlier time, and then had `tail_ns` of work left.
  float starved_after_launch_ns = kLongAgoNs;
  float starved_after_start_ns = kLongAgoNs;
  float tail_ns = 0;
};

// A transfer, or a run of compute kernels with the short pauses between them.
struct Task {
  // A task's time is kept in one of its rank's slots for as long as others need it. This slot has the rank's start.
  static constexpr uint16_t kOrigin = 0;

  bool communicates() const { return !IsComputePhase(phase); }

  // Its times with the GPU's work multiplied by `gpu`, and the host's times beyond `usual_host_ns` by `host`.
  [[gnu::always_inline]] TaskTimes Scaled(float gpu, float host, float usual_host_ns) const {
    TaskTimes scaled = times;
    scaled.work_ns *= gpu, scaled.tail_ns *= gpu;
    if (host == 1) return scaled;
    for (float* ns :
         {&scaled.host_ns, &scaled.after_sync_ns, &scaled.starved_after_launch_ns, &scaled.starved_after_start_ns}) {
      if (*ns > usual_host_ns) *ns = usual_host_ns + host * (*ns - usual_host_ns);
    }
    // The GPU finishes its work while a slow host is busy, which only looks like a synchronisation.
    if (scaled.host_ns < times.host_ns && !surely_synchronised) scaled.after_sync_ns = kLongAgoNs;
    return scaled;
  }

  TaskTimes times;               // As measured.
  uint32_t first_operation = 0;  // In RankTasks::operations.
  int32_t group = -1;
  uint16_t operations = 0;
  uint16_t step = 0;  // The first replayed step is 0.
  uint16_t slot = kOrigin;
  uint16_t sync = kOrigin;
  std::array<uint16_t, 3> after{};
  Phase phase = Phase::kCompute;
  uint8_t log2_bytes = 0;
  bool launched : 1 = false;  // Whether it has a launch of its own.
  bool surely_synchronised : 1 = false;
  bool needs_peers : 1 = false;
};

struct TaskEvent {
  enum Kind : uint8_t { kLaunch, kStart, kEnd };  // Only transfers have an end, since compute's follows from its start.
  uint32_t task : 30;
  uint32_t kind : 2;
};

struct RankTasks {
  std::vector<Task> tasks;           // In order of launch.
  std::vector<TaskEvent> events;     // Each comes after those that it depends on.
  std::vector<uint64_t> operations;  // Match::id of each matched operation.
  std::vector<double> kernels;       // By step.
  // By task, when it started and ended. Only KeepWaitsForOtherReplicas needs these.
  std::vector<std::pair<int64_t, int64_t>> periods_ns;
  JobTime start{};
  float host_start_ns = 0;  // From `start`. It is negative if the host was ahead of its GPU.
  double unmatched_ns = 0;  // Exposed communication whose wait for peers is unknown.
  uint32_t slots = 1;
};

}  // namespace ndtrace
