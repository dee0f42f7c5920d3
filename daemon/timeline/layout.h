#pragma once

#include <span>

#include "absl/status/status.h"
#include "daemon/timeline/timeline.h"
#include "daemon/timeline/traffic.h"

namespace ndtrace {

// Sets the timeline's mesh, declared or inferred, each group's axis, and the microbatches. `traffic` goes by rank.
// Fails if a declared mesh contradicts the job.
absl::Status SetLayout(std::span<const RankTraffic> traffic, Timeline& timeline);

}  // namespace ndtrace
