#pragma once

#include <span>

#include "daemon/timeline/job/job.h"
#include "daemon/timeline/mesh/group_uses.h"
#include "daemon/timeline/mesh/mesh.h"
#include "daemon/timeline/mesh/traffic.h"

namespace ndtrace {

// The mesh that the traffic shows. `traffic` goes by rank and `uses` by group.
Mesh InferMesh(const RecordedJob& job, std::span<const RankTraffic> traffic, std::span<const GroupUse> uses);

}  // namespace ndtrace
