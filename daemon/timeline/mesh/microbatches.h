#pragma once

#include <span>

#include "daemon/timeline/mesh/group_uses.h"
#include "daemon/timeline/mesh/mesh.h"
#include "daemon/timeline/mesh/schedule.h"

namespace ndtrace {

struct Microbatching {
  int microbatches = 0;  // 0 if unknown.
  int chunks = 1;
  Schedule schedule;
};

// Without a pipeline, microbatches are backward passes. With one, they are counted from its first and last stage's
// sends.
Microbatching FindMicrobatching(const RecordedJob& job, const Mesh& mesh, std::span<const RankTraffic> traffic,
                                std::span<const GroupUse> uses);

}  // namespace ndtrace
