#pragma once

// CUPTI now and then gives one activity a time that cannot be true: zero, far off, or an absurd duration. Left in, it
// would stretch the recording or cover whole steps, so it is left out and counted as lost.

#include <cstdint>
#include <vector>

#include "proto/records.h"

namespace ndtrace {

// The cause under which such activities are counted.
inline constexpr char kNoUsableTime[] = "no_usable_time";

// Removes the activities that contradict their stream, which runs its work in the order of the launches, and returns
// them. Times must be in range, and about in nanoseconds. The rest keep their order.
std::vector<Activity> RemoveOutOfStreamOrder(std::vector<Activity>& activities);

}  // namespace ndtrace
