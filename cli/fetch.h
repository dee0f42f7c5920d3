#pragma once

#include <vector>

#include "cli/client.h"

namespace ndtrace {

struct FetchOptions {
  ControlOptions control;
  std::filesystem::path output;  // Empty for a new folder in the working directory.
  std::vector<int> ranks;        // Empty for all.
  uint64_t recording = 0;        // 0 for the latest or, with `ranks`, for the one that `output` holds.
};

// Copies a recording from the daemon and prints its report.
absl::Status RunFetch(const FetchOptions& options);

}  // namespace ndtrace
