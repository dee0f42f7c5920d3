#pragma once

// The first pass over a rank's digest. It gathers what matching, steps and the mesh need, so that it is read only once.

#include "absl/status/statusor.h"
#include "daemon/timeline/matching/match_table.h"
#include "daemon/timeline/mesh/traffic.h"
#include "daemon/timeline/steps/rank_steps.h"

namespace ndtrace {

struct RankScan {
  StepBounds bounds;
  SharedStepCounts shared_steps;
  RankTraffic traffic;
  uint64_t matched_on_host = 0;  // Each such operation counts on its communicator's first rank.
};

// Also adds the rank's operations to `table`. Memory does not grow with the recording's length.
absl::StatusOr<RankScan> ScanRank(const RecordedJob& job, const Rank& rank, const RankClock& clock, MatchTable& table);

}  // namespace ndtrace
