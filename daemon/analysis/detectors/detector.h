#pragma once

#include <span>
#include <vector>

#include "daemon/analysis/breakdown/links.h"
#include "daemon/analysis/breakdown/thresholds.h"
#include "daemon/analysis/detectors/finding.h"

namespace ndtrace {

struct DetectorInput {
  bool has_enough_steps() const { return steps.size() >= kThresholds.min_steps; }
  double total_ns() const { return step_ns * static_cast<double>(steps.size()); }

  const Timeline& timeline;
  std::span<const RankProfile> profiles;  // In the order of Timeline::ranks.
  std::span<const Link> links;
  std::span<const int> steps;  // Steady steps, all of one kind.
  double step_ns;              // Their mean duration,
  double median_step_ns;       // and the median.
};

// A detector looks for one kind of fault, and knows nothing of what the others found. They run side by side.
using Detector = Detections (*)(const DetectorInput& input);

std::span<const Detector> RegisteredDetectors();

}  // namespace ndtrace
