#pragma once

#include <filesystem>

#include "absl/status/status.h"

namespace ndtrace {

struct DiffOptions {
  std::filesystem::path before;
  std::filesystem::path after;
  bool json = false;
};

absl::Status RunDiff(const DiffOptions& options);

}  // namespace ndtrace
