#pragma once

// All ranks of a job must count the same kernels as communication, or their compute times cannot be compared. A digest
// has the names that were known where it was made, and it can be made again only where its segments are at hand.

#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "daemon/timeline/job/warnings.h"

namespace ndtrace {

// Makes the ranks' digests agree with `job.communication_names` and count the `inferred` kernels as communication.
// A kernel that some rank without segments counts otherwise stays so on all ranks, and is marked in the result.
absl::StatusOr<WithWarnings<RecordedJob>> ClassifyKernelsAlike(RecordedJob job, std::span<const std::string> inferred);

}  // namespace ndtrace
