#pragma once

#include <filesystem>

#include "absl/status/status.h"
#include "daemon/timeline/job/job.h"

namespace ndtrace {

// Adds summaries to a part's digests, if its job is large and they halve the number of spans. It needs no other host.
absl::Status WriteSummaries(const std::filesystem::path& part, const TimelineOptions& options = {});

}  // namespace ndtrace
