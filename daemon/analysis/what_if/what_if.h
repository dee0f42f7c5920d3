#pragma once

// Estimates the step's time with even work and no slow rank, and what makes it take longer than that.

#include <cstdint>
#include <vector>

#include "base/ranks.h"
#include "daemon/analysis/what_if/replay.h"

namespace ndtrace {

struct WhatIf {
  // The slowdown caused by one thing alone, and its share of the whole slowdown. The shares overlap.
  template <typename T>
  struct Cause {
    T which;
    double slowdown;
    double share;
  };

  int steps = 0;  // How many were replayed; with none, the rest means nothing.
  double measured_ns = 0;
  double replayed_ns = 0;
  double ideal_ns = 0;
  double error = 0;  // The median over the steps of how far the replay is from the measurement, as a share of that.
  double slowdown = 1;
  // Each list has the largest first. In a large job, only the likeliest ranks are tried.
  std::vector<Cause<GlobalRank>> workers;
  std::vector<Cause<int>> stages;
  std::vector<Cause<Phase>> operations;
  std::vector<double> critical_shares;  // Each rank's share of the critical path, in the order of Timeline::ranks.
};

// The steps to replay: the last ones after warm-up, as many as a fixed budget of memory allows.
struct ReplayWindow {
  int first = 0;
  int count = 0;
};
ReplayWindow ChooseWindow(const Timeline& timeline);

// The mean of replayed steps. Ranks begin the first as they were measured to, so it is left out if there are others.
double MeanStepNs(const Timeline& timeline, const std::vector<double>& steps_ns);

WhatIf EstimateWhatIf(const Timeline& timeline, const Replay& replay, ReplayWindow window);

}  // namespace ndtrace
