#pragma once

#include <filesystem>
#include <functional>
#include <vector>

#include "absl/status/statusor.h"

namespace ndtrace {

// Runs a command that reads captures, where the user may have given other tools' files or an archive instead. Each such
// path is made a capture in a scratch folder, and changed to name that. The command then runs in a child process, so
// that the folder is removed however it ends. Call it before any thread is started.
absl::StatusOr<int> RunOnCaptures(const std::vector<std::filesystem::path*>& inputs,
                                  const std::function<absl::StatusOr<int>()>& command);

}  // namespace ndtrace
