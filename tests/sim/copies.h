#pragma once

#include <filesystem>

#include "absl/status/status.h"
#include "tests/sim/config.h"

namespace ndtrace::sim {

// Writes the digests of a job that is too large to simulate. Only `replicas` of its data-parallel replicas are run, one
// of them with the fault. The others are copies of the healthy ones, under their own ranks, hosts and communicators.
absl::Status WriteWithCopies(const Config& config, int replicas, const std::filesystem::path& folder);

}  // namespace ndtrace::sim
