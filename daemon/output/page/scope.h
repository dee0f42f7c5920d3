#pragma once

// How much of a timeline fits in the page. Steps are given up first, then the detail of all ranks but the suspects,
// their neighbours in the mesh and an even sample, and last whole ranks.

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "daemon/analysis/report.h"

namespace ndtrace {

struct PageScope {
  enum Detail : uint8_t { kLeftOut, kPasses, kFull };

  int first_step = 0;
  int steps = 0;               // 0 if the capture has none; the whole recording is then in scope.
  std::vector<Detail> detail;  // By rank.
  size_t slices_per_rank = 0;  // A rank that has more is cut short.

  bool Holds(int step) const { return steps == 0 || (step >= first_step && step < first_step + steps); }
};

absl::StatusOr<PageScope> ChoosePageScope(const Timeline& timeline, const Report& report);

}  // namespace ndtrace
