#pragma once

#include <span>

#include "daemon/timeline/match_table.h"
#include "daemon/timeline/steps.h"
#include "daemon/timeline/timeline.h"

namespace ndtrace {

// Gives the ranks' steps common numbers and fills the timeline's steps. Both spans go by rank.
void AlignSteps(std::span<const StepVotes> votes, std::span<StepBounds> bounds, Timeline& timeline);

}  // namespace ndtrace
