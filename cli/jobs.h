#pragma once

#include "cli/client.h"

namespace ndtrace {

absl::Status RunJobs(const ControlOptions& options);

}  // namespace ndtrace
