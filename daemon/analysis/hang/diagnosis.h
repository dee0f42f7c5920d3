#pragma once

#include <vector>

#include "daemon/analysis/hang/hang.h"
#include "daemon/analysis/hang/snapshot_ranks.h"

namespace ndtrace {

// Adds the findings and victims of a job that has enqueued no operation for hang.quiet_ns. A silence shorter than
// `pause_ns` is usual for that job.
void DiagnoseHang(const SnapshotRanks& job, int64_t pause_ns, Hang& hang);

}  // namespace ndtrace
