#include "daemon/timeline/phases/passes.h"

#include <algorithm>

#include "base/statistics.h"
#include "daemon/timeline/mesh/traffic.h"
#include "daemon/timeline/phases/chunked_passes.h"

namespace ndtrace {
namespace {

// Compute spans of one phase with no pipeline transfer between them.
struct ComputeRun {
  Phase phase;
  Source source;
  int32_t range;
  uint32_t first_span;
  uint32_t end_span;
  uint64_t transfers_before;  // A bit for each Phase; 0 if it follows the run before it directly.
  uint64_t kernels = 0;
  int64_t busy_ns = 0;
};

constexpr uint64_t Bit(Phase phase) { return uint64_t{1} << static_cast<int>(phase); }

std::vector<ComputeRun> FindRuns(const Rank& owner, const RankTimeline& rank, std::span<const Declaration> declarations,
                                 uint32_t first, uint32_t end) {
  const std::vector<Span>& spans = rank.digest.spans;
  // The optimizer's turn comes after the last backward work, or else with its own first kernel.
  uint32_t backward_end = 0, update_begin = end, update_end = 0;
  const auto is_unexplained = [&](uint32_t index) {
    return IsUnexplainedTransfer(owner, spans[index], rank.OperationsOf(index));
  };
  bool transfers_within_passes = false;
  for (uint32_t index = first; index < end; ++index) {
    if (IsBackward(spans[index], declarations[index])) {
      transfers_within_passes |= is_unexplained(index);
      backward_end = index + 1, update_begin = end, update_end = 0;
    } else if (spans[index].kind == Span::kOptimizer) {
      update_begin = std::min(update_begin, index), update_end = index + 1;
    }
  }
  // An optimizer on the CPU ends its step by copying the new parameters in.
  bool updates_on_cpu = false;
  for (uint32_t index = backward_end; backward_end > 0 && rank.labels[first].step >= 0 && index < end; ++index) {
    if ((update_end == 0 || updates_on_cpu) && spans[index].to_device_bytes >= kLargeCopyBytes) {
      updates_on_cpu = true, update_end = index + 1;
    }
  }
  if (backward_end > 0 && update_end > 0) update_begin = backward_end;

  std::vector<ComputeRun> runs;
  uint64_t transfers = 0;
  for (uint32_t index = first; index < end; ++index) {
    const Span& span = spans[index];
    if (IsPipelinePhase(rank.labels[index].phase)) transfers |= Bit(rank.labels[index].phase);
    // Experts and sequence shards send during backward passes too, and a pipeline only between passes.
    const bool after_backward = !runs.empty() && runs.back().phase == Phase::kBackward;
    if (backward_end > 0 && !IsBackward(span, declarations[index]) && is_unexplained(index) &&
        (after_backward || !transfers_within_passes)) {
      transfers |= Bit(Phase::kSendRecv);
    }
    if (span.communicates() || (span.kernels == 0 && !(updates_on_cpu && index >= update_begin && index < update_end)))
      continue;
    ComputeRun run{Phase::kCompute, Source::kInferred, declarations[index].pass_range, index, index, transfers};
    if (run.range >= 0) {
      run.phase = declarations[index].pass, run.source = Source::kDeclared;
    } else if (span.has(Span::kAutograd)) {
      run.phase = Phase::kBackward, run.source = Source::kObserved;
    } else if (index < backward_end) {
      run.phase = Phase::kForward;
    } else if (index >= update_begin && index < update_end) {
      run.phase = Phase::kOptimizer;
    }
    if (runs.empty() || runs.back().phase != run.phase || runs.back().range != run.range ||
        (transfers != 0 && run.range < 0 && run.phase != Phase::kOptimizer)) {
      runs.push_back(run);
    }
    transfers = 0;
    runs.back().end_span = index + 1;
    runs.back().kernels += span.kernels;
    runs.back().busy_ns += span.busy_ns;
  }
  return runs;
}

// The thread that calls backward() launches a little of it, such as the first gradient. Other short work between
// passes are no pass either. Nor is anything inferred to be a phase that the job declares elsewhere in the step.
void MergeMinorRuns(std::vector<ComputeRun>& runs) {
  ComputeRun largest{};
  std::vector<int64_t> backward_ns;
  std::array<bool, kPhaseCount> declared{};
  for (const ComputeRun& run : runs) {
    declared[static_cast<int>(run.phase)] |= run.range >= 0;
    if (run.phase == Phase::kForward && run.busy_ns > largest.busy_ns) largest = run;
    if (run.phase == Phase::kBackward) backward_ns.push_back(run.busy_ns);
  }
  // The largest run may be several forward passes with nothing to part them.
  const int64_t pass_ns = backward_ns.empty() ? largest.busy_ns : std::min(largest.busy_ns, Median(backward_ns));
  for (size_t i = 0; i < runs.size(); ++i) {
    ComputeRun& run = runs[i];
    if (run.range >= 0) continue;
    if (declared[static_cast<int>(run.phase)]) run.phase = Phase::kCompute;
    if (run.phase != Phase::kForward || 4 * run.busy_ns > pass_ns || 2 * run.kernels > largest.kernels) continue;
    const auto joins = [&](size_t other, size_t later) {
      return other < runs.size() && runs[other].source == Source::kObserved && runs[later].transfers_before == 0;
    };
    run.phase = joins(i + 1, i + 1) || joins(i - 1, i) ? Phase::kBackward : Phase::kCompute;
  }
  size_t kept = 0;
  for (const ComputeRun& run : runs) {
    ComputeRun* before = kept > 0 ? &runs[kept - 1] : nullptr;
    if (before != nullptr && before->phase == run.phase && before->range == run.range && run.transfers_before == 0) {
      before->end_span = run.end_span;
      before->source = std::max(before->source, run.source);
    } else {
      runs[kept++] = run;
    }
  }
  runs.resize(kept);
}

// With no autograd thread to go by, what a stage has just received tells what it computes.
void InferFromTransfers(std::vector<ComputeRun>& runs) {
  if (std::ranges::any_of(runs, [](const ComputeRun& run) { return run.phase == Phase::kBackward; })) return;
  for (size_t i = 0; i < runs.size(); ++i) {
    if (runs[i].phase != Phase::kCompute) continue;
    constexpr uint64_t kFused = Bit(Phase::kForwardSendBackwardRecv);
    const uint64_t after = i + 1 < runs.size() ? runs[i + 1].transfers_before : 0;
    const bool got_gradients = (runs[i].transfers_before & (Bit(Phase::kBackwardRecv) | kFused)) != 0;
    const bool sends_activations = (after & (Bit(Phase::kForwardSend) | kFused)) != 0;
    // On the first stage, nothing parts a backward pass from the next forward one.
    if (got_gradients != sends_activations) runs[i].phase = got_gradients ? Phase::kBackward : Phase::kForward;
  }
}

// Replaces the step's forward and backward passes, which are the last of `rank.passes` from `first_pass` on.
void UseChunkedPasses(const Layout& layout, int stage, uint32_t first, uint32_t end, size_t first_pass,
                      RankTimeline& rank) {
  const std::vector<Span>& spans = rank.digest.spans;
  std::vector<Pass> passes;
  std::vector<const ChunkedPass*> pass_of(end - first);
  const std::vector<ChunkedPass> found = FindChunkedPasses(layout, stage, rank, first, end);
  for (const ChunkedPass& each : found) {
    if (each.end_ns < each.start_ns) continue;
    const Source source = each.phase == Phase::kBackward && !each.spans.empty() ? Source::kObserved : Source::kInferred;
    const uint32_t first_span = !each.spans.empty() ? each.spans.front()
                                : passes.empty()    ? first
                                                    : passes.back().end_span;
    passes.push_back({each.phase, source, rank.labels[first].step, each.scheduled.microbatch, each.start_ns,
                      each.end_ns, first_span, each.spans.empty() ? first_span : each.spans.back() + 1,
                      each.scheduled.chunk, each.gradients});
    for (const uint32_t span : each.spans) pass_of[span - first] = &each, rank.labels[span].source = source;
  }
  // Communication and copies go with the pass that they follow, and those of the autograd thread with a backward one.
  const ChunkedPass *latest = found.empty() ? nullptr : &found.front(), *latest_backward = nullptr;
  for (uint32_t span = first; span < end && latest != nullptr; ++span) {
    if (pass_of[span - first] != nullptr) latest = pass_of[span - first];
    if (latest->phase == Phase::kBackward) latest_backward = latest;
    const ChunkedPass* pass = spans[span].has(Span::kAutograd) ? latest_backward : latest;
    SpanLabel& label = rank.labels[span];
    label.during = pass != nullptr ? pass->phase : Phase::kBackward;
    label.microbatch = pass != nullptr ? pass->scheduled.microbatch : -1;
    label.chunk = pass != nullptr ? pass->scheduled.chunk : 0;
    if (!spans[span].communicates()) label.phase = label.during;
  }
  const auto after = std::find_if(rank.passes.begin() + first_pass, rank.passes.end(),
                                  [&](const Pass& pass) { return pass.first_span >= end; });
  rank.passes.insert(rank.passes.erase(rank.passes.begin() + first_pass, after), passes.begin(), passes.end());
}

}  // namespace

void FindPasses(const Layout& layout, const Rank& owner, std::span<const Declaration> declarations, uint32_t first,
                uint32_t end, RankTimeline& rank) {
  if (first >= end) return;
  std::vector<ComputeRun> runs = FindRuns(owner, rank, declarations, first, end);
  MergeMinorRuns(runs);
  if (layout.chunks == 1) InferFromTransfers(runs);

  const int step = rank.labels[first].step, stage = std::max(layout.stages[owner.index], 0);
  const size_t first_pass = rank.passes.size();
  std::array<std::vector<ScheduledPass>, 2> orders;  // Forward and backward.
  if (layout.chunks > 1) orders = {PassOrder(layout, stage, false), PassOrder(layout, stage, true)};
  std::array<int, kPhaseCount> counts{};
  // A job's first step also holds its set-up, which may run the model to learn its shapes.
  const int forwards = std::ranges::count(runs, Phase::kForward, &ComputeRun::phase);
  if (layout.microbatches > 0 && step == 0) {
    counts[static_cast<int>(Phase::kForward)] = std::min(layout.microbatches * layout.chunks - forwards, 0);
  }
  for (size_t i = 0; i < runs.size(); ++i) {
    const ComputeRun& run = runs[i];
    ScheduledPass scheduled;
    if (step >= 0 && (run.phase == Phase::kForward || run.phase == Phase::kBackward)) {
      const std::vector<ScheduledPass>& order = orders[run.phase == Phase::kBackward];
      const int count = counts[static_cast<int>(run.phase)]++;
      if (count >= 0 && layout.chunks == 1) scheduled.microbatch = count;
      if (count >= 0 && count < order.size()) scheduled = order[count];
    }
    Pass pass{run.phase,          run.source,     step,         scheduled.microbatch, JobTime{kMaxTime},
              JobTime{-kMaxTime}, run.first_span, run.end_span, scheduled.chunk};
    // Communication belongs to the pass that it follows, or to the first.
    for (uint32_t index = i == 0 ? first : run.first_span; index < (i + 1 < runs.size() ? runs[i + 1].first_span : end);
         ++index) {
      const Span& span = rank.digest.spans[index];
      SpanLabel& label = rank.labels[index];
      label.during = IsBackward(span, declarations[index]) ? Phase::kBackward : run.phase;
      if (declarations[index].pass_range >= 0) label.during = declarations[index].pass;
      if (label.during == run.phase) label.microbatch = scheduled.microbatch, label.chunk = scheduled.chunk;
      if (span.communicates()) continue;
      label.phase = label.during = run.phase;
      label.source = run.source;
      if ((span.kernels == 0 && index >= run.end_span) || index < run.first_span || span.has(Span::kUnfinished))
        continue;
      pass.start_ns = std::min(pass.start_ns, JobTime{span.start_ns});
      pass.end_ns = std::max(pass.end_ns, JobTime{span.end_ns()});
    }
    if (run.phase != Phase::kCompute && pass.start_ns <= pass.end_ns) rank.passes.push_back(pass);
  }
  if (step < 0 || layout.microbatches == 0 || (layout.chunks == 1 && !layout.schedule.splits_backward())) return;
  if (std::ranges::any_of(runs, [](const ComputeRun& run) { return run.source == Source::kDeclared; })) return;
  while (end > first && !rank.digest.spans[end - 1].has(Span::kAutograd)) --end;
  if (end > first) UseChunkedPasses(layout, stage, first, end, first_pass, rank);
}

}  // namespace ndtrace
