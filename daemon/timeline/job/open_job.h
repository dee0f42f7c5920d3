#pragma once

#include "absl/status/statusor.h"
#include "daemon/timeline/job/job.h"
#include "daemon/timeline/job/warnings.h"

namespace ndtrace {

// Numbers the capture's ranks and joins their communicators. Fails if it holds no rank.
absl::StatusOr<WithWarnings<RecordedJob>> OpenJob(Capture capture, const TimelineOptions& options);

}  // namespace ndtrace
