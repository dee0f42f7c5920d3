#pragma once

#include "daemon/analysis/report.h"

namespace ndtrace {

// One step cannot show that a difference lasts.
inline constexpr size_t kFewestStepsToBlame = 2;

// Sets the largest cost and the verdict from the rest of the report, and adds each finding's saving to its summary.
void WriteVerdict(const Timeline& timeline, Report& report);

}  // namespace ndtrace
