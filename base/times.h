#pragma once

// Instants, in nanoseconds, with a type for each clock. Durations are plain integers whose names end in `_ns`.
//
// An instant converts to int64_t for storing and printing. Adding a duration keeps its type, the difference of two is a
// duration, and mixing two clocks does not compile.

#include <concepts>
#include <cstdint>

namespace ndtrace {

// CLOCK_MONOTONIC as a traced process sees it. Its records are stored on this clock.
enum ProcessTime : int64_t {};

// CLOCK_MONOTONIC as a host's daemon sees it. It differs from ProcessTime by the time namespaces' offsets.
enum HostTime : int64_t {};

// The clock that a timeline puts all ranks on, which is the lowest rank's ProcessTime.
enum JobTime : int64_t {};

template <typename T>
concept Instant = std::same_as<T, ProcessTime> || std::same_as<T, HostTime> || std::same_as<T, JobTime>;

template <Instant T, std::integral D>
constexpr T operator+(T time, D duration_ns) {
  return T{static_cast<int64_t>(time) + static_cast<int64_t>(duration_ns)};
}

template <Instant T, std::integral D>
constexpr T operator-(T time, D duration_ns) {
  return T{static_cast<int64_t>(time) - static_cast<int64_t>(duration_ns)};
}

template <Instant A, Instant B>
requires(!std::same_as<A, B>) int64_t operator-(A, B) = delete;

template <Instant A, Instant B>
requires(!std::same_as<A, B>) bool operator==(A, B) = delete;

template <Instant A, Instant B>
requires(!std::same_as<A, B>) int operator<=>(A, B) = delete;

}  // namespace ndtrace
