#pragma once

// Divides what a rank computes longer than its peers into what more work explains, and what is left for its GPU.

#include <vector>

#include "daemon/analysis/detectors/delays.h"

namespace ndtrace {

// All lists go by the comparisons.
struct WorkAndSpeed {
  std::vector<Comparison> time, blocks;
  // The time that the rank's work would take on its peers' GPUs, over the time that they took for theirs.
  std::vector<StepSeries> work;
  std::vector<std::string_view> causes;  // Of its more work or its slow GPU, as a Finding::cause.
  bool blocks_vary = false;              // The ranks' thread blocks differ anew in each step.
};
WorkAndSpeed DivideWorkAndSpeed(const DetectorInput& input, const PeerGroups& peers);

// Whether the ranks' batches vary, and most hosts stand still within passes of a size that is new to them. Libraries
// compile or tune kernels for each new shape.
bool HostsPauseForNewShapes(const DetectorInput& input, const PeerGroups& peers);

}  // namespace ndtrace
