#pragma once

// Work that reads whole recordings runs in a child process with a memory limit, so that no capture can take the daemon
// down. The child is this same program.

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "daemon/server/step_window.h"

namespace ndtrace {

inline constexpr uint64_t kDefaultWorkerMemoryMib = 4096;

// If this process is such a child, does its work and gives its exit code. `main` must call it first.
std::optional<int> RunIfWorker(int argc, char** argv);

absl::Status DigestInChild(const std::filesystem::path& part, uint64_t memory_mib);

// Writes a capture's report into its folder, as text and JSON, and gives the verdict's first sentence.
absl::StatusOr<std::string> ReportInChild(const std::filesystem::path& capture, uint64_t memory_mib);

// Counts for one process of the part, since ranks keep in step.
absl::StatusOr<StepCount> CountStepsInChild(const std::filesystem::path& part, uint64_t memory_mib);

}  // namespace ndtrace
