#include "daemon/clock/clock_map.h"

#include <algorithm>
#include <cmath>

namespace ndtrace {

int64_t ClockMap::OffsetAt(int64_t time_ns) const {
  if (time_ns <= points_.front().time_ns) return points_.front().offset_ns;
  if (time_ns >= points_.back().time_ns) return points_.back().offset_ns;
  const auto next = std::ranges::upper_bound(points_, time_ns, {}, &Point::time_ns);
  const Point& from = next[-1];
  const double part = static_cast<double>(time_ns - from.time_ns) / static_cast<double>(next->time_ns - from.time_ns);
  return from.offset_ns + std::llround(part * static_cast<double>(next->offset_ns - from.offset_ns));
}

}  // namespace ndtrace
