#include "daemon/timeline/steps/rank_steps.h"

#include <algorithm>
#include <numeric>

#include "absl/container/flat_hash_set.h"
#include "base/statistics.h"
#include "daemon/digest/period.h"

namespace ndtrace {
namespace {

using Steps = std::vector<StepBounds::Step>;  // Their times are set last.

// A first step that has this share of the work of the least of the others was recorded from its beginning.
constexpr double kWholeStepShare = 0.99;
// What follows the optimizer and costs less than this share of a step may be bookkeeping, such as averaging the loss.
constexpr double kBookkeepingShare = 0.05;

Steps StepsByRanges(const Digest& digest, std::span<const Declaration> declarations) {
  Steps steps;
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
  return backward_outside && !backward_inside ? Steps() : steps;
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

auto SumOverSpans(const Digest& digest, uint32_t first, uint32_t end, auto field) {
  decltype(field(Span())) sum = 0;
  for (uint32_t span = first; span < end; ++span) sum += field(digest.spans[span]);
  return sum;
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

Steps StepsByOptimizer(const Digest& digest, std::vector<OptimizerStep> updates) {
  if (updates.size() < 2) return {};
  // The first update also makes the optimizer's state, so the last is compared with the one before it.
  const bool last_is_cut = updates.size() > 2 && updates.back().kernels < updates[updates.size() - 2].kernels;
  const auto busy = [](const Span& span) { return span.busy_ns; };
  const int64_t step_busy_ns =
      SumOverSpans(digest, updates.front().last_span, updates.back().last_span, busy) / (updates.size() - 1);
  if (last_is_cut) updates.pop_back();
  Steps steps;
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

Steps StepsByKernelNames(const Digest& digest) {
  Steps steps;
  int64_t first = -1;
  for (uint32_t span = 0; span < digest.spans.size(); ++span) {
    if (digest.spans[span].has(Span::kBeginsRepeat)) first = span;
    if (digest.spans[span].has(Span::kEndsRepeat) && first >= 0) {
      steps.push_back({static_cast<uint32_t>(std::exchange(first, -1)), span + 1});
    }
  }
  return steps;
}

Steps StepsByOperations(const Digest& digest) {
  std::vector<uint32_t> tokens, spans;
  for (const SpanOperation& each : digest.operations) {
    if (!each.large()) continue;
    tokens.push_back(OperationToken(each.communicator, each.function, each.peer, each.bytes));
    spans.push_back(each.span);
  }
  const RepeatingPattern pattern = RepeatingPattern::Find(tokens);
  Steps steps;
  for (const size_t start : pattern.FindRepetitions(tokens)) {
    const uint32_t first = start == 0 ? 0 : spans[start - 1] + 1, end = spans[start + pattern.size() - 1] + 1;
    if (first < end) steps.push_back({first, end});
  }
  return steps;
}

// Layers and microbatches repeat too. Unlike a step they may lack one of the passes, or the reduction of gradients.
bool CouldBeSteps(const Digest& digest, std::span<const Declaration> declarations, const Steps& repeats) {
  if (repeats.empty()) return false;
  // Each kind of work is a pass, or a communicator's large all-reduces and reduce-scatters.
  absl::flat_hash_set<int64_t> anywhere, in_first, in_last;
  const auto note = [&](uint32_t span, int64_t kind) {
    anywhere.insert(kind);
    if (span >= repeats.front().first_span && span < repeats.front().end_span) in_first.insert(kind);
    if (span >= repeats.back().first_span && span < repeats.back().end_span) in_last.insert(kind);
  };
  for (uint32_t span = 0; span < digest.spans.size(); ++span) {
    if (digest.spans[span].busy_ns > 0) note(span, IsBackward(digest.spans[span], declarations[span]) ? -1 : -2);
  }
  for (const SpanOperation& each : digest.operations) {
    const bool reduces = each.function == pb::FUNCTION_ALL_REDUCE || each.function == pb::FUNCTION_REDUCE_SCATTER;
    if (each.large() && reduces) note(each.span, each.communicator);
  }
  return in_first.size() == anywhere.size() && in_last.size() == anywhere.size();
}

// A repetition begins wherever the recording did. In training, the optimizer and the next forward pass make the longest
// stretch between two backward passes, so each step is made to begin with that.
Steps BeginAfterBackward(const Digest& digest, std::span<const Declaration> declarations, const Steps& repeats) {
  struct Stretch {
    uint32_t first_span;
    uint64_t kernels;
  };
  std::vector<Stretch> stretches;
  for (uint32_t span = 0; span < digest.spans.size(); ++span) {
    if (!IsBackward(digest.spans[span], declarations[span])) {
      if (!stretches.empty()) stretches.back().kernels += digest.spans[span].kernels;
    } else if (stretches.empty() || stretches.back().kernels > 0) {
      stretches.push_back({span + 1, 0});
    } else {
      stretches.back().first_span = span + 1;
    }
  }
  if (stretches.empty()) return repeats;
  const auto from = [&](uint32_t span) { return std::ranges::upper_bound(stretches, span, {}, &Stretch::first_span); };
  const auto begin = from(repeats.front().first_span), end = from(repeats.front().end_span);
  if (begin == end) return repeats;
  // The same stretch of each repetition, and of the partial ones at both ends.
  const ptrdiff_t period = end - begin,
                  longest = std::ranges::max_element(begin, end, {}, &Stretch::kernels) - stretches.begin();
  const auto kernels = [&](const StepBounds::Step& step) {
    return SumOverSpans(digest, step.first_span, step.end_span,
                        [](const Span& span) { return uint64_t{span.kernels}; });
  };
  Steps steps;
  for (size_t i = longest % period; i + period < stretches.size(); i += period) {
    const StepBounds::Step step{stretches[i].first_span, stretches[i + period].first_span};
    if (kernels(step) == kernels(repeats.front())) steps.push_back(step);
  }
  // Something else, such as an evaluation, has broken the count.
  return steps.size() + 1 < repeats.size() ? repeats : steps;
}

Steps StepsByPeriod(const Digest& digest, std::span<const Declaration> declarations) {
  Steps repeats = StepsByKernelNames(digest);
  if (!CouldBeSteps(digest, declarations, repeats)) repeats = StepsByOperations(digest);
  return CouldBeSteps(digest, declarations, repeats) ? BeginAfterBackward(digest, declarations, repeats) : Steps();
}

void SetStepTimes(const Digest& digest, bool continuous_time, Steps& steps) {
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
  std::erase_if(steps, [&](const StepBounds::Step& step) {
    return SumOverSpans(digest, step.first_span, step.end_span,
                        [](const Span& each) { return int{each.has(Span::kUnfinished)}; }) > 0;
  });
}

}  // namespace

std::string_view StepKindName(StepKind kind) {
  return std::array{"train", "prefill", "decode", "other"}[static_cast<int>(kind)];
}

std::string_view InterludeKindName(InterludeKind kind) {
  return std::array{"evaluation", "checkpoint", "other"}[static_cast<int>(kind)];
}

StepBounds FindSteps(const Digest& digest, std::span<const Declaration> declarations, bool continuous_time) {
  StepBounds bounds{"ranges", StepsByRanges(digest, declarations)};
  if (bounds.steps.empty()) {
    const std::vector<OptimizerStep> updates = FindOptimizerSteps(digest, declarations);
    bounds = {"optimizer", StepsByOptimizer(digest, updates)};
    // In a job that trains with a known optimizer, whatever repeats without it is less than a step.
    const bool trains = !updates.empty() && updates.back().follows_work &&
                        std::ranges::any_of(digest.spans, [](const Span& span) { return span.has(Span::kAutograd); });
    if (bounds.steps.empty() && !trains) bounds = {"period", StepsByPeriod(digest, declarations)};
  }
  SetStepTimes(digest, continuous_time, bounds.steps);
  return bounds.steps.empty() ? StepBounds() : bounds;
}

}  // namespace ndtrace
