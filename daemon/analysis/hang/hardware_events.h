#pragma once

#include "daemon/analysis/hang/hang.h"
#include "daemon/analysis/hang/snapshot_ranks.h"

namespace ndtrace {

// The root's GPU as the text names it: by index, UUID and PCI address where its host knows them.
std::string IdentifyGpu(const pb::HostSnapshot& host, HangRoot& root);

// Adds the events that came at about the time at which the job fell silent, to the hang, its summary and its roots.
void AddHardwareEvents(const SnapshotRanks& job, Hang& hang);

}  // namespace ndtrace
