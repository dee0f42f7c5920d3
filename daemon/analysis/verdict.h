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
    kSingleRankJob,
    // The rest are inconclusive.
    kNoGpuWork,
    kOneRankCaptured,
    kTooFewSteps,
    kIncompleteRanks,
    kWaitsCountAsCompute,
  };
  struct Cost {
    enum Kind : uint8_t { kCompute, kExposedCommunication, kPipelineBubble, kLaunchBound };
    Kind kind = kCompute;
    double share = 0;
  };

  Outcome outcome = kNoGpuWork;
  Cost largest_cost;
  Phase most_exposed_phase = Phase::kUnattributed;
  double wait_share = 0;  // The share of exposed communication that is waiting for peers.
  double backward_over_forward = 0;
  std::optional<Cost> long_backward;  // The backward pass's own largest cost, if that pass is unusually long.
};

// Reads all of the report but its verdict.
Verdict ReachVerdict(const Timeline& timeline, const Report& report);

}  // namespace ndtrace
