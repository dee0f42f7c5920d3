#pragma once

#include <cmath>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/times.h"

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
  explicit ClockMap(std::vector<Point> points) : points_(std::move(points)) {}

  // The straight piece of the map around one time.
  struct Segment {
    int64_t from_ns = 0;
    int64_t to_ns = 0;
    Point point{};
    double slope = 0;

    // Rounded as std::llround does, without the call.
    int64_t OffsetAt(int64_t time_ns) const {
      const double change_ns = static_cast<double>(time_ns - point.time_ns) * slope;
      return point.offset_ns + static_cast<int64_t>(change_ns + std::copysign(0.5, change_ns));
    }
  };
  Segment SegmentAt(int64_t time_ns) const;

  int64_t OffsetAt(int64_t time_ns) const { return SegmentAt(time_ns).OffsetAt(time_ns); }
  int64_t operator()(int64_t time_ns) const { return time_ns + OffsetAt(time_ns); }

  ClockMap Inverse() const;
  // This map, followed by `next`.
  ClockMap Then(const ClockMap& next) const;

  const std::vector<Point>& points() const { return points_; }

 private:
  std::vector<Point> points_;
};

// Maps many times that lie close to each other, without a search for each.
class ClockCursor {
 public:
  explicit ClockCursor(const ClockMap& map) : map_(map) {}

  int64_t operator()(int64_t time_ns) {
    if (time_ns < segment_.from_ns || time_ns >= segment_.to_ns) segment_ = map_.SegmentAt(time_ns);
    return time_ns + segment_.OffsetAt(time_ns);
  }

 private:
  const ClockMap& map_;
  ClockMap::Segment segment_;
};

// How a rank's times get onto job time.
struct RankClock {
  ClockMap to_job;
  std::optional<int64_t> bound_ns;  // The true offset lies within this of the map's; nothing if that cannot be said.
  std::string source;               // "same host", "probes", "operations", "wall clock" or "uncorrected".
  int64_t middle_offset_ns = 0;     // The map's offset at the capture's middle.

  JobTime operator()(ProcessTime time) const { return JobTime{to_job(time)}; }
};

}  // namespace ndtrace
