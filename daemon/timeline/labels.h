#pragma once

#include "daemon/timeline/steps.h"
#include "daemon/timeline/timeline.h"

namespace ndtrace {

// Fills the labels, passes, steps and ranges of a rank that has its digest and matches.
void LabelRank(const Timeline& timeline, size_t index, const StepBounds& bounds, RankTimeline& rank);

}  // namespace ndtrace
