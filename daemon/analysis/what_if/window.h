#pragma once

// Which steps to replay, and how they stand for all steady ones.

#include <span>
#include <vector>

#include "daemon/timeline/timeline.h"

namespace ndtrace {

struct ReplayWindow {
  // The mean steady step, from a duration for each replayed one.
  double MeanStepNs(std::span<const double> steps_ns) const;

  int first = 0;
  int count = 0;
  // For each replayed step, the share of the steady steps that it stands for. One that is replayed only because it lies
  // between others has 0.
  std::vector<double> weights;
};

// Consecutive steps, as many as a fixed budget of memory allows.
ReplayWindow ChooseWindow(const Timeline& timeline);

}  // namespace ndtrace
