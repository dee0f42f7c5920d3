#pragma once

#include <cstdint>
#include <ctime>

namespace ndtrace {

inline constexpr int64_t kMicrosecond = 1'000;
inline constexpr int64_t kMillisecond = 1'000'000;
inline constexpr int64_t kSecond = 1'000'000'000;

// CLOCK_MONOTONIC as this process sees it. In a daemon this is "host time".
inline int64_t MonotonicNs() {
  timespec now{};
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * kSecond + now.tv_nsec;
}

// What this process's time namespace adds to the kernel's monotonic clock.
int64_t TimeNamespaceOffsetNs();

}  // namespace ndtrace
