#include "daemon/clock/clock_map.h"

#include <algorithm>
#include <cmath>

#include "base/statistics.h"

namespace ndtrace {

ClockMap::ClockMap(std::vector<Point> points) : points_(std::move(points)) {
  for (size_t i = 1; i < points_.size(); ++i) {
    const Point &from = points_[i - 1], &to = points_[i];
    slopes_.push_back(Share(to.offset_ns - from.offset_ns, to.time_ns - from.time_ns));
  }
}

int64_t ClockMap::Interpolate(int64_t time_ns) const {
  if (time_ns <= points_.front().time_ns) return points_.front().offset_ns;
  const auto next = std::ranges::upper_bound(points_, time_ns, {}, &Point::time_ns);
  const Point& from = next[-1];
  const double change_ns = static_cast<double>(time_ns - from.time_ns) * slopes_[&from - points_.data()];
  // Rounded as std::llround does, without the call.
  return from.offset_ns + static_cast<int64_t>(change_ns + std::copysign(0.5, change_ns));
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
