#pragma once

#include <filesystem>

#include "absl/status/statusor.h"
#include "proto/snapshot.pb.h"

namespace ndtrace {

// Replaces the snapshot in a folder that exists.
absl::Status WriteSnapshot(const std::filesystem::path& folder, const pb::JobSnapshot& snapshot);

// The folder's own snapshot, or else those that `ndtrace-cli run` keeps in the parts of its latest attempt.
absl::StatusOr<pb::JobSnapshot> ReadSnapshot(const std::filesystem::path& folder);

}  // namespace ndtrace
