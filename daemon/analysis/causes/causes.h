#pragma once

// Says why a finding's ranks are slow. A cause is named only where they differ from their peers.

#include <span>

#include "daemon/analysis/detectors/detector.h"

namespace ndtrace {

struct CauseInput {
  // The steps that a finding shows in.
  std::span<const int> StepsOf(const Finding& finding) const { return finding.steps.empty() ? steps : finding.steps; }

  const Timeline& timeline;
  std::span<const RankProfile> profiles;  // In the order of Timeline::ranks.
  std::span<const int> steps;             // All steady steps.
};

// Sets the cause of each finding that has none yet, and adds the evidence for it. It also says what could not be read.
void AddCauses(const CauseInput& input, Detections& found);

}  // namespace ndtrace
