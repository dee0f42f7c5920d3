#pragma once

#include <cstddef>
#include <functional>

#include "absl/status/status.h"

namespace ndtrace {

// Calls `work` once for each index below `count`, on a few threads. It stops early at an error, and returns one.
// An exception, such as std::bad_alloc, reaches the caller whichever thread it was thrown on.
// Work that mostly waits for a disk gets those threads even where there are fewer cores.
absl::Status ParallelFor(size_t count, const std::function<absl::Status(size_t)>& work, bool waits_for_disk = false);

}  // namespace ndtrace
