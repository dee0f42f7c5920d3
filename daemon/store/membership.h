#pragma once

// Which parts belong in a capture: those that are there and should not be, and those that should be and are not.

#include <cstdint>
#include <set>
#include <vector>

#include "daemon/store/capture.h"

namespace ndtrace {

struct ClaimedRanks {
  uint32_t world_size = 0;
  std::set<int> ranks;
};

// Those of the widest launcher. Under `srun torchrun`, the launcher's own process has a rank too, which counts nodes.
ClaimedRanks ClaimedRanksOf(const pb::Manifest& manifest);

// The attempt of the job that each part is of. torchrun counts only the restarts that its own node's workers caused, so
// the parts' counts do not compare. Parts that ran together get one number: the highest of their counts, or one more
// than the attempt before if another node's count has risen since.
std::vector<uint32_t> AttemptsOfParts(const std::vector<Part>& parts);

// Keeps the fullest of the parts that are copies of one another, with a warning.
void DropCopies(Capture& capture);

// If `ndtrace-cli run` wrote any of the parts, leaves out those of other jobs than the latest, with a warning.
void KeepLatestRun(Capture& capture);

// Fills capture.missing_hosts from the roster, with warnings.
void NameMissingHosts(Capture& capture);

}  // namespace ndtrace
