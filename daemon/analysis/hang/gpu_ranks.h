#pragma once

#include <vector>

#include "proto/snapshot.pb.h"

namespace ndtrace {

// A process that drives several GPUs is as many ranks, and its ledger has their operations in any order. This gives one
// snapshot for each of those GPUs, by ordinal, with only its communicators and operations. It gives none for a process
// that is one rank. The ledger's indices must be in range.
std::vector<pb::ProcessSnapshot> SplitByGpu(const pb::ProcessSnapshot& process);

}  // namespace ndtrace
