#pragma once

#include <span>

#include "daemon/timeline/group_kinds.h"
#include "daemon/timeline/timeline.h"
#include "daemon/timeline/traffic.h"

namespace ndtrace {

// The mesh that the traffic shows. `traffic` goes by rank and `uses` by group.
Mesh InferMesh(const Timeline& timeline, std::span<const RankTraffic> traffic, std::span<const GroupUse> uses);

}  // namespace ndtrace
