#pragma once

#include <vector>

#include "daemon/store/counters.h"
#include "daemon/timeline/timeline.h"

namespace ndtrace {

struct RankCounter {
  struct Sample {
    JobTime time{};
    int64_t value = 0;
  };

  CounterKey key;
  bool cumulative = false;
  std::vector<Sample> samples;  // In order of time, and never empty.
};

// Of a part's counters, those of a rank's process and GPU and those of its host and the host's ports, on job time.
std::vector<RankCounter> CountersOfRank(const Timeline& timeline, const Rank& rank, const HostCounters& host);
// The same from the capture. There are none if the rank's part has none.
absl::StatusOr<std::vector<RankCounter>> ReadCountersOfRank(const Timeline& timeline, const Rank& rank);

}  // namespace ndtrace
