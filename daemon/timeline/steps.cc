#include "daemon/timeline/steps.h"

#include <algorithm>
#include <limits>
#include <numeric>

#include "absl/container/flat_hash_map.h"
#include "base/statistics.h"
#include "daemon/timeline/repeats.h"

namespace ndtrace {
namespace {

using Cuts = std::vector<StepBounds::Step>;  // With spans, but no times yet.

// A first step that has this share of the work of the least of the others was recorded from its beginning.
constexpr double kWholeStepShare = 0.99;
// What follows the optimizer and costs less than this share of a step may be bookkeeping, such as averaging the loss.
constexpr double kBookkeepingShare = 0.05;

Cuts StepsByRanges(const Digest& digest, std::span<const Declaration> declarations) {
  Cuts steps;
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
  return backward_outside && !backward_inside ? Cuts() : steps;
}

// The optimizer's last span in each step, and how many kernels the optimizer had in that step.
struct Update {
  uint32_t last_span;
  uint64_t kernels;
};

std::vector<Update> FindUpdates(const Digest& digest, std::span<const Declaration> declarations) {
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
  std::vector<Update> updates;
  for (const Candidate& each : candidates) {
    if (any_backward ? each.after_backward : 3 * each.busy_before_ns > usual_gap_ns) updates.emplace_back();
    if (updates.empty()) continue;
    updates.back() = {each.span, updates.back().kernels + digest.spans[each.span].kernels};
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

Cuts StepsByOptimizer(const Digest& digest, std::span<const Declaration> declarations) {
  std::vector<Update> updates = FindUpdates(digest, declarations);
  if (updates.size() < 2) return {};
  // The first update also makes the optimizer's state, so the last is compared with the one before it.
  const bool last_is_cut = updates.size() > 2 && updates.back().kernels < updates[updates.size() - 2].kernels;
  const auto busy = [](const Span& span) { return span.busy_ns; };
  const int64_t step_busy_ns =
      SumOverSpans(digest, updates.front().last_span, updates.back().last_span, busy) / (updates.size() - 1);
  if (last_is_cut) updates.pop_back();
  Cuts steps;
  for (const Update& update : updates) {
    const uint32_t first = steps.empty() ? 0 : steps.back().end_span;
    const uint32_t end = EndOfBookkeeping(digest, update.last_span + 1, kBookkeepingShare * step_busy_ns);
    if (end > first) steps.push_back({first, end});
  }
  const auto work = [&](const StepBounds::Step& step) {
    return SumOverSpans(digest, step.first_span, step.end_span,
                        [](const Span& span) { return span.communicates() ? 0 : span.blocks + span.kernels; });
  };
  uint64_t least = std::numeric_limits<uint64_t>::max();
  for (size_t i = 1; i < steps.size(); ++i) least = std::min(least, work(steps[i]));
  if (static_cast<double>(work(steps.front())) < kWholeStepShare * static_cast<double>(least)) {
    steps.erase(steps.begin());
  }
  return steps;
}

Cuts StepsByKernelNames(const Digest& digest) {
  Cuts steps;
  int64_t first = -1;
  for (uint32_t span = 0; span < digest.spans.size(); ++span) {
    if (digest.spans[span].has(Span::kBeginsRepeat)) first = span;
    if (digest.spans[span].has(Span::kEndsRepeat) && first >= 0) {
      steps.push_back({static_cast<uint32_t>(std::exchange(first, -1)), span + 1});
    }
  }
  return steps;
}

Cuts StepsByOperations(const Digest& digest) {
  absl::flat_hash_map<std::tuple<uint32_t, uint8_t, int32_t, uint64_t>, uint32_t> ids;
  std::vector<uint32_t> tokens, spans;
  for (const SpanOperation& each : digest.operations) {
    if (!each.large()) continue;
    // Sizes tell layers apart, but those of an all-to-all change from step to step.
    const uint64_t bytes = NeedsEveryRank(each.function) ? each.bytes : 0;
    tokens.push_back(ids.try_emplace({each.communicator, each.function, each.peer, bytes}, ids.size()).first->second);
    spans.push_back(each.span);
  }
  const std::span<const uint32_t> pattern = FindRepeatingPattern(tokens);
  Cuts steps;
  for (const size_t start : FindCopies(tokens, pattern)) {
    const uint32_t first = start == 0 ? 0 : spans[start - 1] + 1, end = spans[start + pattern.size() - 1] + 1;
    if (first < end) steps.push_back({first, end});
  }
  return steps;
}

void SetStepTimes(const Digest& digest, bool sampled, Cuts& steps) {
  int64_t ended_ns = 0;
  uint32_t span = 0;
  for (StepBounds::Step& step : steps) {
    for (; span < step.first_span; ++span) ended_ns = std::max(ended_ns, digest.spans[span].end_ns());
    const bool follows = !sampled && span > 0;
    step.start_ns = follows ? ended_ns : kMaxTime;
    if (sampled) ended_ns = 0;
    for (; span < step.end_span; ++span) {
      if (!follows) step.start_ns = std::min(step.start_ns, digest.spans[span].start_ns);
      ended_ns = std::max(ended_ns, digest.spans[span].end_ns());
    }
    step.end_ns = ended_ns;
  }
  std::erase_if(steps, [&](const StepBounds::Step& step) {
    return SumOverSpans(digest, step.first_span, step.end_span,
                        [](const Span& each) { return int{each.has(Span::kUnfinished)}; }) > 0;
  });
}

}  // namespace

StepBounds FindSteps(const Digest& digest, std::span<const Declaration> declarations, bool sampled) {
  StepBounds bounds{"ranges", StepsByRanges(digest, declarations)};
  if (bounds.steps.empty()) bounds = {"optimizer", StepsByOptimizer(digest, declarations)};
  if (bounds.steps.empty()) bounds = {"period", StepsByKernelNames(digest)};
  if (bounds.steps.empty()) bounds = {"period", StepsByOperations(digest)};
  SetStepTimes(digest, sampled, bounds.steps);
  return bounds.steps.empty() ? StepBounds() : bounds;
}

}  // namespace ndtrace
