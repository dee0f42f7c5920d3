#pragma once

#include <cstddef>
#include <string>

#include "daemon/server/host.h"

namespace ndtrace {

// Users choose their jobs' names and ranks, so there are limits to how many of them become labels.
inline constexpr size_t kMaxMetricJobs = 64;
inline constexpr size_t kMaxMetricRanks = 256;

// In Prometheus's text format.
std::string RenderMetrics(HostMeasures measures, const std::filesystem::path& state_dir);

}  // namespace ndtrace
