#pragma once

#include <cstdint>
#include <string>

#include "absl/time/time.h"

namespace ndtrace {

// For people, in this process's time zone: "2026-03-01 04:05:06 CET". A time of 0 is "?".
inline std::string FormatClockTime(int64_t wall_ns) {
  if (wall_ns == 0) return "?";
  return absl::FormatTime("%Y-%m-%d %H:%M:%S %Z", absl::FromUnixNanos(wall_ns), absl::LocalTimeZone());
}

// For JSON, whose readers would round nanoseconds since 1970: "2026-03-01T03:05:06.789Z". A time of 0 is null.
template <typename Json>
Json ClockTimeJson(int64_t wall_ns) {
  if (wall_ns == 0) return Json();
  return Json(absl::FormatTime("%Y-%m-%dT%H:%M:%E3SZ", absl::FromUnixNanos(wall_ns), absl::UTCTimeZone()));
}

}  // namespace ndtrace
