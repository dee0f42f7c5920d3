#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "daemon/server/step_window.h"
#include "proto/records.pb.h"

namespace ndtrace {

struct RunOptions {
  std::vector<std::string> command;
  std::filesystem::path output;  // Empty for a new folder in the working directory.
  pb::Level level = pb::LEVEL_KERNELS;
  RecordingLength length;  // From the first CUDA call; by default there is no limit.
  bool json = false;
};

// Records a command under a daemon inside this process, and gives its exit code. Fails only before the command starts.
// Call it before any thread is started.
absl::StatusOr<int> RunAndRecord(const RunOptions& options);

// NDTRACE_AGENT, or else the libagent.so that was installed or built with this program.
absl::StatusOr<std::filesystem::path> FindAgent();

}  // namespace ndtrace
