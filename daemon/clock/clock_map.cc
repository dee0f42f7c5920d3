#include "daemon/clock/clock_map.h"

#include <algorithm>
#include <limits>

namespace ndtrace {

ClockMap::Segment ClockMap::SegmentAt(int64_t time_ns) const {
  const auto next = std::ranges::upper_bound(points_, time_ns, {}, &Point::time_ns);
  if (next == points_.begin()) return {std::numeric_limits<int64_t>::min(), next->time_ns, *next};
  const Point& from = next[-1];
  if (next == points_.end()) return {from.time_ns, std::numeric_limits<int64_t>::max(), from};
  return {from.time_ns, next->time_ns, from,
          static_cast<double>(next->offset_ns - from.offset_ns) / static_cast<double>(next->time_ns - from.time_ns)};
}

ClockMap ClockMap::Inverse() const {
  std::vector<Point> points;
  for (const Point& point : points_) {
    const int64_t time_ns = point.time_ns + point.offset_ns;
    if (points.empty() || time_ns > points.back().time_ns) points.push_back({time_ns, -point.offset_ns});
  }
  return ClockMap(std::move(points));
}

ClockMap ClockMap::Then(const ClockMap& next) const {
  // The time of a level map's one point means nothing.
  std::vector<int64_t> times;
  if (points_.size() > 1 || next.points_.size() == 1) {
    for (const Point& point : points_) times.push_back(point.time_ns);
  }
  if (next.points_.size() > 1) {
    const ClockMap back = Inverse();
    for (const Point& point : next.points_) times.push_back(back(point.time_ns));
  }
  std::ranges::sort(times);
  times.erase(std::unique(times.begin(), times.end()), times.end());
  std::vector<Point> points;
  points.reserve(times.size());
  for (const int64_t time_ns : times) points.push_back({time_ns, next((*this)(time_ns)) - time_ns});
  return ClockMap(std::move(points));
}

}  // namespace ndtrace
