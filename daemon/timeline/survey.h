#pragma once

// The first pass over a rank's digest, which needs neither the job's steps nor its mesh.

#include "absl/status/statusor.h"
#include "daemon/timeline/match_table.h"
#include "daemon/timeline/steps.h"
#include "daemon/timeline/traffic.h"

namespace ndtrace {

struct RankSurvey {
  StepBounds bounds;
  StepVotes votes;
  RankTraffic traffic;
};

// Also adds the rank's operations to `table`. Memory is bounded, if steps can be told by ranges or by the optimizer.
absl::StatusOr<RankSurvey> SurveyRank(const Timeline& timeline, size_t index, MatchTable& table);

}  // namespace ndtrace
