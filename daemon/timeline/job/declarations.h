#pragma once

// What a job's own ranges say of each span.

#include <cstdint>
#include <vector>

#include "daemon/digest/digest.h"
#include "daemon/timeline/job/phase.h"

namespace ndtrace {

struct Declaration {
  int32_t step_range = -1;  // The outermost range named as a step, in Digest::ranges.
  int32_t pass_range = -1;  // The range that gives `pass`.
  Phase pass = Phase::kCompute;
  Phase communication = Phase::kCompute;  // kCompute if none is declared.
};

// By span. All are empty unless `use_ranges`.
std::vector<Declaration> FindDeclarations(const Digest& digest, bool use_ranges);

inline bool IsBackward(const Span& span, const Declaration& declared) {
  return declared.pass_range >= 0 ? declared.pass == Phase::kBackward : span.has(Span::kAutograd);
}

}  // namespace ndtrace
