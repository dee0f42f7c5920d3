#pragma once

// Where one rank's steps begin and end. It takes no other rank to tell.

#include <cstdint>
#include <string_view>
#include <vector>

#include "daemon/digest/digest.h"
#include "daemon/timeline/declarations.h"

namespace ndtrace {

struct StepBounds {
  struct Step {
    uint32_t first_span;
    uint32_t end_span;
    int64_t start_ns;  // The end of the step before, if that was recorded; else the start of the first span.
    int64_t end_ns;
    int number = -1;  // In Timeline::steps, once the ranks' steps have been lined up.
  };

  std::string_view source = "none";  // "ranges", "optimizer", "period" or "none".
  std::vector<Step> steps;           // Whole ones only.
};

// `sampled`: separate steps were laid end to end, so each begins with its own first span.
StepBounds FindSteps(const Digest& digest, std::span<const Declaration> declarations, bool sampled);

inline StepBounds FindSteps(const Digest& digest, bool use_ranges, bool sampled) {
  return FindSteps(digest, FindDeclarations(digest, use_ranges), sampled);
}

}  // namespace ndtrace
