#pragma once

#include <vector>

#include "daemon/analysis/hang/hang.h"
#include "daemon/analysis/hang/rank_index.h"

namespace ndtrace {

// Adds the findings and victims of a silent job. `ended_early`: the first of `first_ended` went while the job was still
// making progress.
void FindRoots(const HangRoster& roster, const std::vector<int>& first_ended, bool ended_early, Hang& hang);

}  // namespace ndtrace
