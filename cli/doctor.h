#pragma once

#include "absl/status/statusor.h"
#include "cli/client.h"

namespace ndtrace {

// Gives the exit code: 1 if a check failed.
absl::StatusOr<int> RunDoctor(const ControlOptions& options);

}  // namespace ndtrace
