#pragma once

// Where one rank's steps begin and end. It takes no other rank to tell.

#include <span>

#include "daemon/timeline/job/declarations.h"
#include "daemon/timeline/steps/step_bounds.h"

namespace ndtrace {

// Without `continuous_time`, each step begins with its own first span.
StepBounds FindSteps(const Digest& digest, std::span<const Declaration> declarations, bool continuous_time);

}  // namespace ndtrace
