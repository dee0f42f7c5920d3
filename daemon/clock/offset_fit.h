#pragma once

// Estimates the offset between two clocks from one-sided limits, such as probes and matched operations give.
//
// The error bounds assume nothing about delays. They assume that the clocks' relative rate is at most kMaxDrift, and
// varies by at most kWander during the capture. If the limits disprove the latter, more wander is allowed.

#include <algorithm>
#include <cstdint>
#include <optional>
#include <vector>

#include "daemon/clock/clock_map.h"

namespace ndtrace {

// NTP slews each clock by at most 500 ppm.
inline constexpr double kMaxDrift = 1e-3;
inline constexpr double kWander = 50e-6;

// Offsets are added to the first clock to give the second. Times are on the first, in any order.
struct OffsetEvidence {
  std::vector<ClockMap::Point> at_most;
  std::vector<ClockMap::Point> at_least;
  // Pairs of nearly simultaneous events. They may guide the estimate, but never narrow its bounds.
  std::vector<ClockMap::Point> near;
};

struct Period {
  int64_t from_ns = 0;
  int64_t to_ns = 0;

  Period On(const ClockMap& map) const { return {map(from_ns), map(to_ns)}; }
  Period With(const Period& other) const { return {std::min(from_ns, other.from_ns), std::max(to_ns, other.to_ns)}; }
};

// All through `period`, the true offset is at most `below_ns` less than the map's, and at most `above_ns` more.
struct OffsetFit {
  ClockMap map;
  std::optional<Period> period;  // If absent, the bounds hold at all times.
  int64_t below_ns = 0;
  int64_t above_ns = 0;
  int64_t noise_ns = 0;  // The map's likely error, going by the scatter of the evidence.

  int64_t bound_ns() const { return std::max(below_ns, above_ns); }
  OffsetFit Inverse() const;
  // This fit, followed by `next`. The number of points stays bounded.
  OffsetFit Then(const OffsetFit& next) const;
};

// Nothing if the limits contradict each other, or those of one side are missing.
std::optional<OffsetFit> FitOffset(const OffsetEvidence& evidence, Period period);

}  // namespace ndtrace
