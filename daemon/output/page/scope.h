#pragma once

// How much of a timeline fits in the page. Steps are given up first, then the detail of all ranks but the suspects,
// their neighbours in the mesh and an even sample, and last whole ranks.

#include <cstdint>
#include <vector>

#include "daemon/analysis/report.h"

namespace ndtrace {

struct PageScope {
  enum Detail : uint8_t { kLeftOut, kPasses, kFull };

  // Work outside any step goes with the step before it. With no steps, the whole recording is in scope.
  bool Holds(const Timeline& timeline, int step, JobTime start_ns) const;

  std::vector<int> steps;      // Ascending.
  std::vector<Detail> detail;  // By rank.
  size_t slices_per_rank = 0;  // A rank that has more is cut short.
  JobTime origin_ns{};         // Times count from here, since JavaScript cannot hold nanoseconds since the epoch.
};

PageScope ChoosePageScope(const Timeline& timeline, const Report& report);

}  // namespace ndtrace
