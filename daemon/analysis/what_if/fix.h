#pragma once

// How a finding tells the replay what would change without its fault.

#include <cstdint>
#include <functional>

#include "daemon/timeline/job/phase.h"

namespace ndtrace {

// A run of compute kernels or one transfer.
struct GpuTask {
  uint32_t index;  // Its rank's position in Timeline::ranks.
  int step;        // In Timeline::steps.
  Phase phase;
  int group;  // In Timeline::groups; -1 for compute, or if it is unknown.
};

struct TimeFactors {
  double gpu = 1;   // For the task's time on the GPU.
  double host = 1;  // For what its host took beyond its peers' time. At 0, the host is as quick as theirs.
};

using Fix = std::function<TimeFactors(const GpuTask&)>;

}  // namespace ndtrace
