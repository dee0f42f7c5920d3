#pragma once

// Compares two ranks' compute kernels by name, over the whole recording, to tell a slow GPU from more work.

#include <optional>

#include "daemon/timeline/job/job.h"

namespace ndtrace {

// Whether the rank's extra time lies in kernels whose time depends on their data, such as embedding lookups, while its
// other kernels are as fast as the peer's.
bool ExcessIsInDataDependentKernels(const Rank& rank, const Rank& peer);

// Of the kernels that both ranks ran equally often, the ratio of their times that `share` of the peer's time in them
// stays below. Nothing if there are no such kernels.
std::optional<double> SharedKernelsRatio(const Rank& rank, const Rank& peer, double share);

// What the capture shows that makes the rank's GPU slower than the peer's, as a Finding::cause. Empty if nothing.
std::string_view KnownHandicap(const Rank& rank, const Rank& peer);

}  // namespace ndtrace
