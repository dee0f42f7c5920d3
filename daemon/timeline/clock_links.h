#pragma once

#include <vector>

#include "daemon/clock/clock_graph.h"
#include "daemon/timeline/timeline.h"

namespace ndtrace {

// What matched operations say about pairs of clocks, on the job time that the ranks have so far. `clock_of` goes by the
// rank's index. Of a large capture, a sample is used.
std::vector<ClockLink> LinkClocks(const Timeline& timeline, const std::vector<int>& clock_of);

}  // namespace ndtrace
