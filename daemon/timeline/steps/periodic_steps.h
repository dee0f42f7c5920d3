#pragma once

#include <span>

#include "daemon/timeline/job/declarations.h"
#include "daemon/timeline/steps/step_bounds.h"

namespace ndtrace {

// Steps as what a rank repeats, for jobs with neither step ranges nor known optimizer kernels. They have no times yet.
StepBounds StepsByPeriod(const Digest& digest, std::span<const Declaration> declarations, bool has_backward);

}  // namespace ndtrace
