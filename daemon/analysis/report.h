#pragma once

// All that is concluded from a timeline. Text, JSON and HTML render this and the timeline, and compute nothing more.

#include <array>
#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "daemon/timeline/timeline.h"

namespace ndtrace {

struct PhaseTotal {
  uint64_t count = 0;
  int64_t total_ns = 0;
  int64_t wait_ns = 0;
};

struct RankReport {
  std::array<PhaseTotal, kPhaseCount> phases;
};

struct Report {
  std::vector<RankReport> ranks;
  int64_t median_step_ns = 0;
};

absl::StatusOr<Report> Analyse(const Timeline& timeline);

}  // namespace ndtrace
