#pragma once

// Another process on the GPUs of all ranks slows them alike, so no comparison with peers shows it. A rank's own steps
// without that process do.

#include "daemon/analysis/causes/suspect.h"

namespace ndtrace {

struct SharedGpu {
  std::vector<int> slowed_steps;  // Empty unless they compute longer than the rank's steps without another process.
  Measurement compute;            // In those steps, against the others.
  double utilization = 0;         // Of the other processes over all steps, as a share; 0 if unknown.
};

// `rank` covers CauseInput::steps.
SharedGpu MeasureSharedGpu(const CauseInput& input, const CounterWindow& rank);
// `ranks` goes by Timeline::ranks. It adds a finding, or else a warning, for those that no finding explains yet.
void ReportSharedGpus(const CauseInput& input, std::span<const SharedGpu> ranks, Detections& found);

}  // namespace ndtrace
