#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <functional>
#include <optional>
#include <string_view>
#include <vector>

#include "base/times.h"
#include "daemon/digest/digest.h"

namespace ndtrace {

enum class StepKind : uint8_t { kTrain, kPrefill, kDecode, kOther };
inline std::string_view StepKindName(StepKind kind) {
  return std::array{"train", "prefill", "decode", "other"}[static_cast<int>(kind)];
}

enum class InterludeKind : uint8_t { kEvaluation, kCheckpoint, kOther };
inline std::string_view InterludeKindName(InterludeKind kind) {
  return std::array{"evaluation", "checkpoint", "other"}[static_cast<int>(kind)];
}

// Unusual time where two steps meet, as one rank sees it. A mere pause may be that rank's fault or a wait for another's
// checkpoint, so it takes all ranks to tell whether it is an interlude.
struct RankInterlude {
  uint32_t first_span = 0;
  uint32_t end_span = 0;
  JobTime start_ns{};
  JobTime end_ns{};
  std::optional<JobTime> evaluation_ns;  // When forward passes began that have no backward pass.
  std::optional<JobTime> checkpoint_ns;  // When unusually large copies to the host began.
  bool has_other_work = false;           // It holds work that a declared or repeating step does not.

  bool is_only_a_pause() const { return !evaluation_ns && !checkpoint_ns && !has_other_work; }
};

// One rank's steps.
struct StepBounds {
  struct Step {
    uint32_t first_span;
    uint32_t end_span;
    JobTime start_ns;  // The end of the step before, if that was recorded; else the start of the first span.
    JobTime end_ns;
    StepKind kind = StepKind::kTrain;
    std::optional<RankInterlude> before;  // It overlaps this step, the one before it, or both.
  };

  std::string_view source = "none";  // "ranges", "optimizer", "period" or "none".
  std::vector<Step> steps;           // Whole ones only.
  // Otherwise these are mere repetitions, which may begin anywhere in a step, or be its microbatches or layers.
  bool known_to_be_whole = true;
};

using StepList = std::vector<StepBounds::Step>;

// Adds up a field of spans `first` to `end`. The field is a member of Span or a function of one.
auto SumOverSpans(const Digest& digest, uint32_t first, uint32_t end, auto field) {
  decltype(std::invoke(field, Span()) + 0) sum = 0;
  for (uint32_t span = first; span < end; ++span) sum += std::invoke(field, digest.spans[span]);
  return sum;
}

// Calls visit(span index, its operations) for spans `first` to `end`.
void ForEachSpan(const Digest& digest, uint32_t first, uint32_t end, auto visit) {
  auto from = std::ranges::lower_bound(digest.operations, first, {}, &SpanOperation::span);
  for (uint32_t span = first; span < end; ++span) {
    auto to = from;
    while (to != digest.operations.end() && to->span == span) ++to;
    visit(span, std::span<const SpanOperation>(from, to));
    from = to;
  }
}

inline uint64_t ComputeKernels(const Span& span) { return span.communicates() ? 0 : span.kernels; }

// Smaller copies between host and GPU are losses, token ids and the like.
inline constexpr uint64_t kLargeCopyBytes = uint64_t{1} << 20;

}  // namespace ndtrace
