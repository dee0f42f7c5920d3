#pragma once

#include <vector>

#include "daemon/analysis/hang/hang.h"
#include "daemon/analysis/hang/snapshot_ranks.h"

namespace ndtrace {

// Adds the findings and victims of a job that has stopped enqueueing operations. `first_ended` is job.FirstToEnd(), and
// `ended_early` says that one of those ended while the job was still making progress.
void DiagnoseHang(const SnapshotRanks& job, const std::vector<int>& first_ended, bool ended_early, Hang& hang);

}  // namespace ndtrace
