#pragma once

#include <filesystem>

#include "cli/client.h"

namespace ndtrace {

struct HangOptions {
  ControlOptions control;
  std::filesystem::path capture;  // If empty, the daemons are asked.
  std::filesystem::path output;
};

absl::Status RunHang(const HangOptions& options);

// Writes a snapshot into a folder, which is made if need be. One that holds another job's snapshot is refused.
absl::Status SaveSnapshot(const std::filesystem::path& folder, const pb::JobSnapshot& snapshot);

// `folder`, if not empty, is named as the place where the snapshot is.
absl::Status PrintHang(const pb::JobSnapshot& snapshot, const std::filesystem::path& folder, bool json,
                       const std::filesystem::path& capture);

}  // namespace ndtrace
