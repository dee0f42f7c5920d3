#pragma once

// Corrects many clocks from evidence about pairs of them, by chaining each to one whose error is known.

#include <cstdint>
#include <optional>
#include <vector>

#include "daemon/clock/offset_fit.h"

namespace ndtrace {

// A clock that has been mapped to the common time already, so that its expected correction is zero.
struct GraphClock {
  Period period;
  std::optional<int64_t> bound_ns;  // Its error, if that is known.
};

struct ClockLink {
  int from;
  int to;
  OffsetEvidence evidence;
};

struct Correction {
  enum Outcome : uint8_t {
    kNothingBetter,  // The clock keeps the bound that it had.
    kBounded,
    kUnconnected,  // No chain of two-sided links leads to a clock of known error. The map may still help.
    kContradicted,
  };

  Outcome outcome = kUnconnected;
  ClockMap map;  // The identity, unless the evidence shows that the clock is wrong.
  int64_t bound_ns = 0;
};

std::vector<Correction> CorrectClocks(const std::vector<GraphClock>& clocks, const std::vector<ClockLink>& links);

}  // namespace ndtrace
