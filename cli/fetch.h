#pragma once

#include <optional>
#include <vector>

#include "cli/client.h"

namespace ndtrace {

struct FetchOptions {
  ControlOptions control;
  std::filesystem::path output;  // Empty for a new folder in the working directory.
  // Whose kernels to bring; empty for all. Without this, it depends on the job's size.
  std::optional<std::vector<int>> ranks;
  uint32_t small_job = 64;
  int64_t timeout_ns = 0;
  uint64_t recording = 0;  // 0 for the latest, or for the one in `output` if there is something to add to that.
};

// Copies a recording from the daemons and prints its report.
absl::Status RunFetch(const FetchOptions& options);

}  // namespace ndtrace
