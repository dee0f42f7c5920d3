#pragma once

#include <span>
#include <vector>

#include "daemon/clock/clock_graph.h"
#include "daemon/timeline/job/job.h"

namespace ndtrace {

// What matched operations say about pairs of hosts' clocks, once `clocks` have been applied. Both that and `clock_of`
// go by the rank's index. Of a large capture, a sample is used.
std::vector<ClockLink> LinkClocks(const RecordedJob& job, std::span<const RankClock> clocks,
                                  const std::vector<int>& clock_of);

}  // namespace ndtrace
