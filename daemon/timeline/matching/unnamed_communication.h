#pragma once

// A kernel that communicates under an unknown name hides a straggler, since its peers' waiting counts as compute. It
// shows by its behaviour: its calls start apart on the ranks, and end together. A kernel that merely follows a
// collective does the opposite.

#include <span>
#include <string>
#include <vector>

#include "daemon/clock/clock_map.h"
#include "daemon/timeline/job/job.h"

namespace ndtrace {

// The names of such kernels, sorted. Only the digests' heads are read, and a bounded number of ranks is compared.
std::vector<std::string> InferCommunicationKernels(const RecordedJob& job, std::span<const RankClock> clocks);

}  // namespace ndtrace
