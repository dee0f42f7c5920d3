#pragma once

// Where one rank's steps begin and end. It takes no other rank to tell.

#include <cstdint>
#include <string_view>
#include <vector>

#include "base/times.h"
#include "daemon/digest/digest.h"
#include "daemon/timeline/job/declarations.h"

namespace ndtrace {

enum class StepKind : uint8_t { kTrain, kPrefill, kDecode, kOther };
std::string_view StepKindName(StepKind kind);

enum class InterludeKind : uint8_t { kEvaluation, kCheckpoint, kOther };
std::string_view InterludeKindName(InterludeKind kind);

struct StepBounds {
  struct Step {
    uint32_t first_span;
    uint32_t end_span;
    JobTime start_ns;  // The end of the step before, if that was recorded; else the start of the first span.
    JobTime end_ns;
  };

  std::string_view source = "none";  // "ranges", "optimizer", "period" or "none".
  std::vector<Step> steps;           // Whole ones only.
};

// Without `continuous_time`, each step begins with its own first span.
StepBounds FindSteps(const Digest& digest, std::span<const Declaration> declarations, bool continuous_time);

}  // namespace ndtrace
