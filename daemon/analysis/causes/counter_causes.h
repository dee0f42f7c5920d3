#pragma once

#include "daemon/analysis/causes/causes.h"

namespace ndtrace {

// Names the causes that the capture's counters show, and each finding's GPUs. It warns of hardware events, and says
// which counters could not be read.
void AddCounterCauses(const CauseInput& input, Detections& found);

}  // namespace ndtrace
