#pragma once

#include <optional>

#include "daemon/timeline/timeline.h"

namespace ndtrace {

struct Report;

// The report's conclusions: whether a rank holds the others up, and what takes most of the step.
struct Verdict {
  enum Outcome : uint8_t {
    kFault,  // The report's first finding names it.
    kNoStraggler,
    kLongSteps,  // No rank is a straggler, but outlier steps cost too much to pass over.
    kSingleRankJob,
    // The rest are inconclusive.
    kNoGpuWork,
    kOneRankCaptured,
    kTooFewSteps,
    kIncompleteRanks,
    kWaitsCountAsCompute,
  };
  struct Cost {
    enum Kind : uint8_t { kCompute, kExposedCommunication, kPipelineBubble, kLaunchBound, kIdle, kExposedCopies };
    Kind kind = kCompute;
    double share = 0;
  };

  Outcome outcome = kNoGpuWork;
  std::vector<int> long_steps;  // Costly outliers that no finding accounts for, the longest first.
  Cost largest_cost;
  bool outliers_aside = false;  // The largest cost is that of the other steps, since outliers would change its kind.
  Phase most_exposed_phase = Phase::kUnattributed;
  double wait_share = 0;  // The share of exposed communication that is waiting for peers.
  // Shares of the step. Each is 0 unless it is large enough to be explained.
  double reductions_share = 0;     // Exposed transfers of gradients.
  double cpu_optimizer_share = 0;  // The GPU waits for an optimizer that runs on the CPU.
  double copies_share = 0;
  double backward_over_forward = 0;
  std::optional<Cost> long_backward;  // The backward pass's own largest cost, if that pass is unusually long.
};

// Reads all of the report but its verdict.
Verdict ReachVerdict(const Timeline& timeline, const Report& report);

}  // namespace ndtrace
