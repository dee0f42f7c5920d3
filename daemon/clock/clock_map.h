#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace ndtrace {

// Maps one clock to another: an offset that changes along straight lines between points, and stays level outside them.
class ClockMap {
 public:
  struct Point {
    int64_t time_ns;  // On the clock that is mapped.
    int64_t offset_ns;
  };

  ClockMap() : ClockMap(0) {}
  explicit ClockMap(int64_t offset_ns) : points_{{0, offset_ns}} {}
  // Needs at least one point, in order of time.
  explicit ClockMap(std::vector<Point> points);

  int64_t OffsetAt(int64_t time_ns) const {
    return time_ns >= points_.back().time_ns || points_.size() == 1 ? points_.back().offset_ns : Interpolate(time_ns);
  }
  int64_t operator()(int64_t time_ns) const { return time_ns + OffsetAt(time_ns); }

  ClockMap Inverse() const;
  // This map, followed by `next`.
  ClockMap Then(const ClockMap& next) const;

  const std::vector<Point>& points() const { return points_; }

 private:
  int64_t Interpolate(int64_t time_ns) const;

  std::vector<Point> points_;
  std::vector<double> slopes_;  // From each point to the next.
};

// How a rank's times get onto job time, which is the lowest rank's monotonic clock.
struct RankClock {
  ClockMap to_job;
  std::optional<int64_t> bound_ns;  // The true offset lies within this of the map's; nothing if that cannot be said.
  std::string source;               // "same host", "probes", "operations", "wall clock" or "uncorrected".
  int64_t middle_offset_ns = 0;     // The map's offset at the capture's middle.
};

}  // namespace ndtrace
