#pragma once

// A profiler's schedule can repeat, and each of its cycles then writes a file for each rank.

#include <functional>
#include <vector>

#include "absl/status/statusor.h"
#include "daemon/import/staged_rank.h"

namespace ndtrace {

// Each cycle's ranks, in order of time and of rank. Fails if two traces of one rank overlap in time.
absl::StatusOr<std::vector<std::vector<StagedRank>>> SplitIntoCycles(std::vector<StagedRank> ranks);

// Lays the cycles end to end, since nothing is known of the time between them, and gives one entry a rank. Their calls
// must have been numbered, cycle by cycle. `make_folder` gives an empty folder.
absl::StatusOr<std::vector<StagedRank>> JoinCycles(
    std::vector<std::vector<StagedRank>> cycles,
    const std::function<absl::StatusOr<std::filesystem::path>()>& make_folder, std::vector<std::string>& notes);

}  // namespace ndtrace
