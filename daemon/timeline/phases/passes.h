#pragma once

#include <span>

#include "daemon/timeline/job/declarations.h"
#include "daemon/timeline/mesh/layout.h"
#include "daemon/timeline/phases/rank_timeline.h"

namespace ndtrace {

// Finds the forward, backward and optimizer passes among spans `first` to `end`, which are one step or lie between
// steps, and labels those spans with them. Communication must have its phase already.
void FindPasses(const Layout& layout, const Rank& owner, std::span<const Declaration> declarations, uint32_t first,
                uint32_t end, RankTimeline& rank);

}  // namespace ndtrace
