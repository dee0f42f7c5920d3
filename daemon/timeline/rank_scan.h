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
};

// Also adds the rank's operations to `table`. Memory is bounded, if steps can be told by ranges or by the optimizer.
absl::StatusOr<RankScan> ScanRank(const RecordedJob& job, const Rank& rank, const RankClock& clock, MatchTable& table);

}  // namespace ndtrace
