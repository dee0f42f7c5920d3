#pragma once

#include <span>

#include "daemon/timeline/declarations.h"
#include "daemon/timeline/timeline.h"

namespace ndtrace {

// Finds the forward, backward and optimizer passes among spans `first` to `end`, which are one step or lie between
// steps, and labels those spans with them. Communication must have its phase already.
void FindPasses(const Timeline& timeline, const Rank& owner, std::span<const Declaration> declarations, uint32_t first,
                uint32_t end, RankTimeline& rank);

}  // namespace ndtrace
