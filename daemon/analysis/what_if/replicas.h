#pragma once

#include <span>
#include <vector>

#include "daemon/analysis/breakdown/profile.h"
#include "daemon/analysis/what_if/tasks.h"
#include "daemon/analysis/what_if/window.h"

namespace ndtrace {

// The ranks to replay of a job that is too large to replay whole, as ascending positions in Timeline::ranks. A step
// lasts as long as its latest data-parallel replica takes, so these are whole replicas: some of each list of suspects,
// and the latest of the others. Where the replicas are unknown, they are all ranks.
std::vector<int> ChooseReplayedRanks(const Timeline& timeline, std::span<const RankProfile> profiles,
                                     const ReplayWindow& window, std::span<const std::span<const int>> suspects);

// Makes a transfer's wait for ranks that are not replayed a part of its own time, which no fix then removes.
void KeepWaitsForOtherReplicas(std::span<RankTasks> ranks);

}  // namespace ndtrace
