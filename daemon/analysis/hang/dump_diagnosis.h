#pragma once

#include "daemon/analysis/hang/hang.h"
#include "daemon/analysis/hang/snapshot_ranks.h"

namespace ndtrace {

// Finds the roots of a hang from Flight Recorder dumps, and sets the state and summary. Unlike a ledger, a dump says
// which operations have not ended, so nothing is replayed: a rank is blocked in the first of those.
void DiagnoseDumps(const SnapshotRanks& job, Hang& hang);

}  // namespace ndtrace
