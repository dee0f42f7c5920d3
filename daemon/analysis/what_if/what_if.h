#pragma once

// Estimates the step's time without a fault, and with even work and no slow rank at all.

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "base/ranks.h"
#include "daemon/analysis/what_if/fix.h"
#include "daemon/analysis/what_if/replay.h"
#include "daemon/analysis/what_if/window.h"

namespace ndtrace {

struct WhatIf {
  // Why the replay cannot be trusted.
  enum class Doubt : uint8_t { kNoSteps, kUnmatchedCommunication, kUnexplainedWaits };

  // The slowdown caused by one thing alone, and its share of the whole slowdown. The shares overlap.
  template <typename T>
  struct Cause {
    T which;
    double slowdown;
    double share;
  };

  std::optional<Doubt> doubt;  // With one, `ideal_ns`, `slowdown` and the causes mean nothing.
  int steps = 0;               // How many were replayed; with none, the rest means nothing.
  int ranks = 0;               // Likewise. In a large job these are only some replicas.
  double measured_ns = 0;
  double replayed_ns = 0;
  // The median over the steps of how far a prediction is from the measurement, as a share of that. The prediction is
  // given no wait and no gap between tasks, so each has to follow from the dependencies.
  double error = 0;
  double ideal_ns = 0;
  double slowdown = 1;
  // Each list has the largest first. In a large job, only the likeliest ranks are tried.
  std::vector<Cause<GlobalRank>> workers;
  std::vector<Cause<int>> stages;
  std::vector<Cause<Phase>> operations;
  std::vector<double> savings;  // By fault: the share of the mean step that is gained if it alone is gone.
};

struct KnownFault {
  std::span<const int> indices;  // Positions in Timeline::ranks of those that it is blamed on.
  Fix fix;
};

WhatIf EstimateWhatIf(const Timeline& timeline, const Replay& replay, const ReplayWindow& window,
                      std::span<const KnownFault> faults);

}  // namespace ndtrace
