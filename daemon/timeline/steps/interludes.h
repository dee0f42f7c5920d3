#pragma once

#include <span>

#include "daemon/timeline/job/declarations.h"
#include "daemon/timeline/steps/step_bounds.h"

namespace ndtrace {

// Makes each step begin where the one before it ends, and notes in `before` what is unusual where they meet.
StepList JoinedWithInterludes(const Digest& digest, std::span<const Declaration> declarations, StepList steps);

}  // namespace ndtrace
