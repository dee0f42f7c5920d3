#pragma once

#include <cstdint>
#include <vector>

#include "proto/records.pb.h"

namespace ndtrace {

// Maps CUPTI's clock to the process's monotonic clock, by straight lines between samples.
//
// CUPTI's clock is the wall clock, or the TSC once torch.profiler has run, so it can jump and change its unit. Samples
// are split into runs at such jumps, and no line is drawn across one.
class DeviceClock {
 public:
  // With no sample, times are left as they are.
  explicit DeviceClock(std::vector<pb::ClockSample> samples = {});

  // `seen_ns` is a monotonic time soon after the reading was made. It decides between runs that overlap.
  int64_t ToMonotonic(int64_t cupti, int64_t seen_ns) const;

  // A duration in CUPTI's units, that began at the monotonic time `at_ns`, in nanoseconds.
  int64_t Scale(int64_t ticks, int64_t at_ns) const;

  int jumps() const { return runs_.empty() ? 0 : runs_.size() - 1; }
  // The samples' median uncertainty.
  int64_t uncertainty_ns() const { return uncertainty_ns_; }

 private:
  struct Point {
    int64_t cupti;
    int64_t monotonic_ns;
  };
  struct Run {
    std::vector<Point> points;
    double ns_per_tick = 1;

    int64_t Map(int64_t cupti) const;
  };

  std::vector<Run> runs_;
  int64_t uncertainty_ns_ = 0;
};

}  // namespace ndtrace
