#include "daemon/timeline/job/declarations.h"

#include "daemon/timeline/job/ranges.h"

namespace ndtrace {

std::vector<Declaration> FindDeclarations(const Digest& digest, bool use_ranges) {
  std::vector<Declaration> declarations(digest.spans.size());
  if (!use_ranges) return declarations;
  std::vector<std::optional<Phase>> phases;
  std::vector<bool> steps;
  for (const std::string& name : digest.range_names) {
    phases.push_back(PhaseOfRange(name));
    steps.push_back(IsStepRange(name));
  }
  ForEachCoveringRange(digest, [&](uint32_t span, uint32_t range) {
    Declaration& declared = declarations[span];
    const uint32_t name = digest.ranges[range].name;
    if (steps[name] && declared.step_range < 0) declared.step_range = range;
    if (!phases[name]) return;
    if (!IsComputePhase(*phases[name])) {
      declared.communication = *phases[name];
    } else if (declared.pass_range < 0) {
      // The outermost counts: a forward pass that is recomputed inside a backward one is part of that.
      declared.pass_range = range;
      declared.pass = *phases[name];
    }
  });
  return declarations;
}

}  // namespace ndtrace
