#include "daemon/timeline/steps/rank_steps.h"

#include <algorithm>
#include <numeric>

#include "daemon/timeline/steps/forward_steps.h"
#include "daemon/timeline/steps/interludes.h"
#include "daemon/timeline/steps/periodic_steps.h"

namespace ndtrace {
namespace {

// A first step that has this share of the work of the least of the others was recorded from its beginning.
constexpr double kWholeStepShare = 0.99;
// What follows the optimizer and costs less than this share of a step may be bookkeeping, such as averaging the loss.
constexpr double kBookkeepingShare = 0.05;

StepList StepsByRanges(const Digest& digest, std::span<const Declaration> declarations) {
  StepList steps;
  int32_t range = -1;
  bool backward_inside = false, backward_outside = false;
  for (uint32_t span = 0; span < declarations.size(); ++span) {
    const int32_t own = declarations[span].step_range;
    (own >= 0 ? backward_inside : backward_outside) |= IsBackward(digest.spans[span], declarations[span]);
    if (own < 0 || own < range || digest.ranges[own].open) continue;
    if (own != std::exchange(range, own)) steps.push_back({.first_span = span});
    steps.back().end_span = span + 1;
  }
  // Some jobs give the name "step" to the optimizer's.
  return backward_outside && !backward_inside ? StepList() : steps;
}

// The optimizer's last span in each step, and how many kernels the optimizer had in that step.
struct OptimizerStep {
  uint32_t last_span;
  uint64_t kernels;
  bool follows_work;  // Otherwise the recording began with it, or it is part of the job's set-up.
};

std::vector<OptimizerStep> FindOptimizerSteps(const Digest& digest, std::span<const Declaration> declarations) {
  struct Candidate {
    uint32_t span;
    int64_t busy_before_ns;  // Since the candidate before.
    bool after_backward;
  };
  std::vector<Candidate> candidates;
  Candidate next{};
  bool any_backward = false;
  for (uint32_t index = 0; index < digest.spans.size(); ++index) {
    const Span& span = digest.spans[index];
    const bool backward = IsBackward(span, declarations[index]);
    const bool declared = declarations[index].pass_range >= 0;
    if (declared ? declarations[index].pass == Phase::kOptimizer : span.kind == Span::kOptimizer && !backward) {
      next.span = index;
      candidates.push_back(std::exchange(next, {}));
    } else {
      next.busy_before_ns += span.busy_ns;
      next.after_backward |= backward;
      any_backward |= backward;
    }
  }
  // Without a sign of backward passes, updates are told apart by the long stretches of other work between them.
  std::vector<int64_t> gaps_ns;
  for (size_t i = 1; i < candidates.size(); ++i) gaps_ns.push_back(candidates[i].busy_before_ns);
  std::ranges::sort(gaps_ns);
  int64_t usual_gap_ns = 0;
  for (int64_t left_ns = std::reduce(gaps_ns.begin(), gaps_ns.end()) / 2; left_ns > 0; gaps_ns.pop_back()) {
    left_ns -= usual_gap_ns = gaps_ns.back();
  }
  std::vector<OptimizerStep> updates;
  for (const Candidate& each : candidates) {
    const bool follows_work = any_backward ? each.after_backward : 3 * each.busy_before_ns > usual_gap_ns;
    if (follows_work || updates.empty()) updates.push_back({.follows_work = follows_work});
    updates.back().last_span = each.span;
    updates.back().kernels += digest.spans[each.span].kernels;
  }
  return updates;
}

// Small reductions and barriers that follow the optimizer belong to its step.
uint32_t EndOfBookkeeping(const Digest& digest, uint32_t end, int64_t allowance_ns) {
  auto operation = std::ranges::lower_bound(digest.operations, end, {}, &SpanOperation::span);
  for (uint32_t span = end; span < digest.spans.size(); ++span) {
    allowance_ns -= digest.spans[span].busy_ns;
    if (allowance_ns < 0 || digest.spans[span].has(Span::kAutograd)) break;
    for (; operation != digest.operations.end() && operation->span == span; ++operation) {
      if (operation->large() && operation->function != pb::FUNCTION_ALL_GATHER) return end;
      if (operation->function == pb::FUNCTION_ALL_REDUCE) end = span + 1;
    }
  }
  return end;
}

StepList StepsByOptimizer(const Digest& digest, std::vector<OptimizerStep> updates) {
  if (updates.size() < 2) return {};
  // The first update also makes the optimizer's state, so the last is compared with the one before it.
  const bool last_is_cut = updates.size() > 2 && updates.back().kernels < updates[updates.size() - 2].kernels;
  const int64_t step_busy_ns =
      SumOverSpans(digest, updates.front().last_span, updates.back().last_span, &Span::busy_ns) / (updates.size() - 1);
  if (last_is_cut) updates.pop_back();
  StepList steps;
  for (const OptimizerStep& update : updates) {
    const uint32_t first = steps.empty() ? 0 : steps.back().end_span;
    const uint32_t end = EndOfBookkeeping(digest, update.last_span + 1, kBookkeepingShare * step_busy_ns);
    if (end > first) steps.push_back({first, end});
  }
  const auto work = [&](const StepBounds::Step& step) {
    return SumOverSpans(digest, step.first_span, step.end_span,
                        [](const Span& span) { return span.communicates() ? 0 : span.blocks + span.kernels; });
  };
  // Parameters are gathered after an update, so a job's first step has fewer all-gathers than the others.
  const auto operations = [&](const StepBounds::Step& step) {
    const auto from = [&](uint32_t span) {
      return std::ranges::lower_bound(digest.operations, span, {}, &SpanOperation::span);
    };
    return std::count_if(from(step.first_span), from(step.end_span), [](const SpanOperation& each) {
      return each.large() && each.function != pb::FUNCTION_ALL_GATHER;
    });
  };
  const auto falls_short = [&](auto measure) {
    return std::all_of(steps.begin() + 1, steps.end(),
                       [&, first = measure(steps.front())](const StepBounds::Step& step) {
                         return static_cast<double>(first) < kWholeStepShare * static_cast<double>(measure(step));
                       });
  };
  if (!updates.front().follows_work || falls_short(work) || falls_short(operations)) {
    steps.erase(steps.begin());
  }
  return steps;
}

void SetStepTimes(const Digest& digest, bool continuous_time, StepList& steps) {
  int64_t ended_ns = 0;
  uint32_t span = 0;
  for (StepBounds::Step& step : steps) {
    for (; span < step.first_span; ++span) ended_ns = std::max(ended_ns, digest.spans[span].end_ns());
    const bool follows = continuous_time && span > 0;
    step.start_ns = JobTime{follows ? ended_ns : kMaxTime};
    if (!continuous_time) ended_ns = 0;
    for (; span < step.end_span; ++span) {
      if (!follows) step.start_ns = std::min(step.start_ns, JobTime{digest.spans[span].start_ns});
      ended_ns = std::max(ended_ns, digest.spans[span].end_ns());
    }
    step.end_ns = JobTime{ended_ns};
  }
}

}  // namespace

StepBounds FindSteps(const Digest& digest, std::span<const Declaration> declarations, bool continuous_time) {
  bool has_backward = false;
  for (size_t span = 0; span < digest.spans.size() && !has_backward; ++span) {
    has_backward = IsBackward(digest.spans[span], declarations[span]);
  }
  const std::vector<OptimizerStep> updates = FindOptimizerSteps(digest, declarations);
  const bool has_optimizer = !updates.empty() && updates.back().follows_work;
  StepBounds bounds{"ranges", StepsByRanges(digest, declarations)};
  if (bounds.steps.empty()) bounds = {"optimizer", StepsByOptimizer(digest, updates)};
  // In a job that trains with a known optimizer, whatever repeats without it is less than a step.
  if (bounds.steps.empty() && !(has_optimizer && has_backward)) {
    bounds = StepsByPeriod(digest, declarations, has_backward);
  }
  std::erase_if(bounds.steps, [&](const StepBounds::Step& step) {
    return SumOverSpans(digest, step.first_span, step.end_span,
                        [](const Span& each) { return each.has(Span::kUnfinished); }) > 0;
  });
  if (bounds.steps.empty()) return {};

  SetStepTimes(digest, continuous_time, bounds.steps);
  if (!has_backward && !has_optimizer) bounds.steps = WithServingKinds(digest, std::move(bounds.steps));
  if (continuous_time) bounds.steps = JoinedWithInterludes(digest, declarations, std::move(bounds.steps));
  return bounds;
}

}  // namespace ndtrace
