#pragma once

// How much of a timeline goes into a file, and how that shrinks when the file grows too large.

#include <cstdint>
#include <optional>
#include <vector>

#include "daemon/timeline/timeline.h"

namespace ndtrace {

struct Scope {
  bool host = true;                 // Launches, API calls, host ranges and counters.
  bool kernels = true;              // Compute kernels, copies and memsets.
  std::vector<size_t> ranks;        // In Timeline::ranks, ascending.
  std::vector<int> steps;           // Ascending. Empty for all, and what lies outside them.
  std::optional<JobTime> until_ns;  // Slices that start later are left out.

  bool EndsBefore(JobTime time) const { return until_ns && *until_ns < time; }
};

// The scope's steps, also if it has them all.
std::vector<int> StepsOf(const Timeline& timeline, const Scope& scope);

// The next smaller scope, after a file overflowed with about `share` of `scope` written; nothing if there is none.
std::optional<Scope> ShrinkScope(const Timeline& timeline, Scope scope, Axis view, double share);

// Keeps at most `count` ranks, in whole groups along `view` where it can. False if there were no more than that.
bool KeepRanks(const Timeline& timeline, Scope& scope, Axis view, size_t count);

// The job time at which the capture starts.
JobTime CaptureStart(const Timeline& timeline);

std::vector<GlobalRank> GlobalRanks(const Timeline& timeline, const std::vector<size_t>& indices);

}  // namespace ndtrace
