#pragma once

// The single gaps that make up much of a rank's idle (host) time.

#include <cstdint>
#include <vector>

#include "daemon/timeline/timeline.h"

namespace ndtrace {

// The GPU had nothing to run until the host launched `span`.
struct HostStall {
  JobTime start_ns;
  int64_t duration_ns;
  uint32_t span;
};

// Takes a rank's timeline, whole or in consecutive pieces.
class HostStallFinder {
 public:
  explicit HostStallFinder(double step_ns);

  std::vector<HostStall> Find(const RankTimeline& rank);

 private:
  const double least_ns_;
  int64_t busy_until_ns_ = -kMaxTime;
};

// Of the samples that were taken in the stall, the longest lasting stack. Null if there is none.
const StackSample* MainSampleOf(const HostStall& stall, const Stacks& stacks, const RankClock& clock);

}  // namespace ndtrace
