#pragma once

#include <vector>

#include "daemon/clock/clock_map.h"
#include "daemon/timeline/job/warnings.h"

namespace ndtrace {

// How each rank's times get onto job time: by clock probes, matched operations or wall clocks.
WithWarnings<std::vector<RankClock>> AlignClocks(const RecordedJob& job);

}  // namespace ndtrace
