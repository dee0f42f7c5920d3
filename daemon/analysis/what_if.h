#pragma once

// What the step would take if all ranks were alike, and who makes it take longer.

#include <cstdint>
#include <optional>
#include <vector>

#include "daemon/analysis/replay.h"

namespace ndtrace {

struct WhatIf {
  // The slowdown that remains if all but this are ideal, and that as a share of the whole slowdown. Shares overlap.
  struct Part {
    int which;  // A rank's index, a stage or a Phase.
    double slowdown;
    double share;
  };

  int steps = 0;  // How many were replayed; with none, the rest means nothing.
  double measured_ns = 0;
  double replayed_ns = 0;
  double ideal_ns = 0;
  double error = 0;  // The median over the steps of how far the replay is from the measurement, as a share of that.
  double slowdown = 1;
  std::vector<Part> workers, stages, operations;  // Largest first. In a large job, only the likeliest workers.
  std::vector<double> critical_shares;            // By rank.
};

// The steps to replay: the last ones after warm-up, as many as a fixed budget of memory allows.
struct ReplayWindow {
  int first = 0;
  int count = 0;
};
ReplayWindow ChooseWindow(const Timeline& timeline);

// The mean of the steps that count. The first one begins as it was measured, so it counts only if it has to.
double MeanStepNs(const Timeline& timeline, const std::vector<double>& steps_ns);

WhatIf EstimateWhatIf(const Timeline& timeline, const Replay& replay, ReplayWindow window);

}  // namespace ndtrace
