#include "daemon/timeline/steps/periodic_steps.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "daemon/digest/operation_pattern.h"
#include "daemon/timeline/steps/forward_steps.h"

namespace ndtrace {
namespace {

StepList StepsByKernelNames(const Digest& digest) {
  StepList steps;
  int64_t first = -1;
  for (uint32_t span = 0; span < digest.spans.size(); ++span) {
    if (digest.spans[span].has(Span::kBeginsRepeat)) first = span;
    if (digest.spans[span].has(Span::kEndsRepeat) && first >= 0) {
      steps.push_back({static_cast<uint32_t>(std::exchange(first, -1)), span + 1});
    }
  }
  return steps;
}

StepList StepsByOperations(const Digest& digest) {
  std::vector<uint32_t> tokens, spans;
  for (const SpanOperation& each : digest.operations) {
    if (!each.large()) continue;
    tokens.push_back(OperationToken(each.communicator, each.function, each.peer, each.bytes));
    spans.push_back(each.span);
  }
  const RepeatingPattern pattern = RepeatingPattern::Find(tokens);
  StepList steps;
  for (const size_t start : pattern.FindRepetitions(tokens)) {
    const uint32_t first = start == 0 ? 0 : spans[start - 1] + 1, end = spans[start + pattern.size() - 1] + 1;
    if (first < end) steps.push_back({first, end});
  }
  return steps;
}

// The same where sizes vary from step to step.
StepList StepsByRaggedOperations(const Digest& digest) {
  std::vector<OperationTokens> tokens;
  std::vector<uint32_t> spans;
  for (const SpanOperation& each : digest.operations) {
    if (!each.large()) continue;
    tokens.push_back(OperationTokens::Of(each.communicator, each.function, each.peer, each.bytes));
    spans.push_back(each.span);
  }
  const std::vector<size_t> ends = OperationPattern::Find(tokens).FindEnds(tokens);
  StepList steps;
  for (size_t i = 1; i < ends.size(); ++i) {
    if (spans[ends[i - 1]] < spans[ends[i]]) steps.push_back({spans[ends[i - 1]] + 1, spans[ends[i]] + 1});
  }
  return steps;
}

// Layers and microbatches repeat too. Unlike a step they may lack one of the passes, or the reduction of gradients.
bool CouldBeSteps(const Digest& digest, std::span<const Declaration> declarations, const StepList& repeats) {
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

// The spans from the end of one backward pass to the beginning of the next.
struct BetweenBackward {
  uint32_t first_span;
  uint64_t kernels = 0;
  uint32_t end_span = 0;
};

std::vector<BetweenBackward> FindGapsBetweenBackward(const Digest& digest, std::span<const Declaration> declarations) {
  std::vector<BetweenBackward> gaps;
  for (uint32_t span = 0; span < digest.spans.size(); ++span) {
    if (!IsBackward(digest.spans[span], declarations[span])) {
      if (!gaps.empty()) gaps.back().kernels += digest.spans[span].kernels, gaps.back().end_span = span + 1;
    } else if (gaps.empty() || gaps.back().kernels > 0) {
      gaps.push_back({span + 1});
    } else {
      gaps.back() = {span + 1};
    }
  }
  return gaps;
}

// An optimizer on the CPU shows as a wait for the host, after which the new parameters are copied in and gathered.
struct CpuUpdate {
  uint32_t end_span;
  int64_t idle_ns = 0;
};

CpuUpdate FindCpuUpdate(const Digest& digest, const BetweenBackward& gap) {
  uint64_t largest = 0;
  for (uint32_t span = gap.first_span; span < gap.end_span; ++span) {
    largest = std::max(largest, digest.spans[span].to_device_bytes);
  }
  CpuUpdate update{gap.first_span};
  for (uint32_t index = gap.first_span; index < gap.end_span; ++index) {
    const Span& span = digest.spans[index];
    if (span.to_device_bytes >= std::max(kLargeCopyBytes, largest / 4) && span.kernels == 0)
      update.end_span = index + 1;
  }
  if (update.end_span == gap.first_span) return update;
  update.idle_ns = SumOverSpans(digest, gap.first_span, update.end_span, &Span::idle_host_ns);
  while (update.end_span < gap.end_span && digest.spans[update.end_span].communicates()) ++update.end_span;
  return update;
}

// A repetition begins wherever the recording did. In training, the optimizer and the next forward pass make the longest
// gap between two backward passes, so each step is made to begin with that, or with what follows an update on the CPU.
StepList BeginAfterBackward(const Digest& digest, std::span<const Declaration> declarations, const StepList& repeats) {
  const std::vector<BetweenBackward> gaps = FindGapsBetweenBackward(digest, declarations);
  const auto from = [&](uint32_t span) {
    return std::ranges::upper_bound(gaps, span, {}, &BetweenBackward::first_span);
  };
  const StepBounds::Step& first = repeats.front();
  const auto begin = from(first.first_span), end = from(first.end_span);
  if (begin == end) return repeats;
  const size_t period = end - begin;
  size_t chosen = (std::ranges::max_element(begin, end, {}, &BetweenBackward::kernels) - gaps.begin()) % period;
  std::vector<int64_t> update_ns(period);
  if (SumOverSpans(digest, first.first_span, first.end_span, &Span::to_host_bytes) >= kLargeCopyBytes) {
    for (size_t i = 0; i < gaps.size(); ++i) update_ns[i % period] += FindCpuUpdate(digest, gaps[i]).idle_ns;
  }
  const bool updates_on_cpu = std::ranges::max(update_ns) > 0;
  if (updates_on_cpu) chosen = std::ranges::max_element(update_ns) - update_ns.begin();
  const auto bound = [&](size_t i) {
    return updates_on_cpu ? FindCpuUpdate(digest, gaps[i]).end_span : gaps[i].first_span;
  };
  const auto kernels = [&](const StepBounds::Step& step) {
    return SumOverSpans(digest, step.first_span, step.end_span, &Span::kernels);
  };
  // The same gap of each repetition, and of the partial ones at both ends. An evaluation in it adds kernels.
  StepList steps;
  size_t regular = 0;
  for (size_t i = chosen; i + period < gaps.size(); i += period) {
    const StepBounds::Step step{bound(i), bound(i + period)};
    regular += kernels(step) == kernels(first);
    if (kernels(step) == kernels(first) || (!steps.empty() && kernels(step) > kernels(first))) steps.push_back(step);
  }
  // Something else has broken the count.
  return regular + 1 < repeats.size() && steps.size() + 1 < repeats.size() ? repeats : steps;
}

// With no collective to count, work between repetitions that is about as long as one is a pass with other shapes.
StepList WithPassesBetween(const Digest& digest, const StepList& repeats) {
  StepList steps;
  for (const StepBounds::Step& repeat : repeats) {
    const uint32_t from = steps.empty() ? repeat.first_span : steps.back().end_span;
    const uint64_t usual = SumOverSpans(digest, repeat.first_span, repeat.end_span, ComputeKernels);
    const uint64_t between = SumOverSpans(digest, from, repeat.first_span, ComputeKernels);
    if (2 * between >= usual && between < 2 * usual) steps.push_back({from, repeat.first_span});
    steps.push_back(repeat);
  }
  return steps;
}

}  // namespace

StepBounds StepsByPeriod(const Digest& digest, std::span<const Declaration> declarations, bool has_backward) {
  StepList repeats = StepsByKernelNames(digest);
  if (!CouldBeSteps(digest, declarations, repeats)) repeats.clear();
  if (!has_backward) {
    if (StepList passes = StepsByForwardPasses(digest, repeats); !passes.empty()) return {"period", std::move(passes)};
  }
  if (repeats.empty()) repeats = StepsByOperations(digest);
  if (has_backward && !CouldBeSteps(digest, declarations, repeats)) repeats = StepsByRaggedOperations(digest);
  if (!CouldBeSteps(digest, declarations, repeats)) return {};
  return {"period",
          has_backward ? BeginAfterBackward(digest, declarations, repeats) : WithPassesBetween(digest, repeats),
          /*known_to_be_whole=*/false};
}

}  // namespace ndtrace
