#pragma once

#include <filesystem>

#include "absl/status/statusor.h"
#include "cli/doctor/check.h"

namespace ndtrace {

// Loads what a job started from this environment would: the driver, CUPTI, NCCL and the agent. `own_agent` is the one
// that came with this program. The caller must have no other thread.
Checks CheckLibraries(const absl::StatusOr<std::filesystem::path>& own_agent);

}  // namespace ndtrace
