#pragma once

#include "absl/status/status.h"
#include "daemon/timeline/timeline.h"

namespace ndtrace {

// Gives each of the timeline's ranks its clock. The groups must be known.
absl::Status SetRankClocks(Timeline& timeline);

}  // namespace ndtrace
