#include "daemon/timeline/phases/chunked_passes.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "base/statistics.h"

namespace ndtrace {
namespace {

// PyTorch computes the weights' gradients in one small call to autograd for each layer. Before each, the calling thread
// launches a kernel or two, always the same ones.
constexpr uint64_t kMostKernelsOfSmallRun = 6;
// Less than this share of the usual forward pass is none, nor is three times that once all have run.
constexpr double kLeastPassShare = 0.2;
constexpr size_t kMostNamesBetweenWeights = 3;

// Compute spans that follow each other, from the autograd thread or from another.
struct ThreadRun {
  bool autograd = false;
  std::vector<uint32_t> spans;
  uint64_t kernels = 0;

  bool small() const { return kernels <= kMostKernelsOfSmallRun; }
  void Add(const ThreadRun& other) {
    spans.insert(spans.end(), other.spans.begin(), other.spans.end());
    kernels += other.kernels;
  }
};

// The compute between two of a pipeline's transfers.
struct Segment {
  ThreadRun forward, backward, weights;
  int sends_after = 0;

  bool empty() const { return forward.spans.empty() && backward.spans.empty() && weights.spans.empty(); }
};

Segment SortRuns(const Digest& digest, std::span<const ThreadRun> runs, const Schedule& schedule,
                 uint64_t usual_forward_kernels) {
  const auto is_minor = [&](const ThreadRun& run) { return run.small() && 4 * run.kernels < usual_forward_kernels; };
  Segment segment;
  for (size_t first = 0, end = 0; first < runs.size(); first = end) {
    std::set<uint32_t> names;
    size_t minor_runs = 0;
    for (end = first; end < runs.size() && (runs[end].autograd || is_minor(runs[end])); ++end) {
      if (!runs[end].autograd) names.insert(digest.spans[runs[end].spans.front()].name), ++minor_runs;
    }
    if (end == first) segment.forward.Add(runs[end++]);
    const bool side_by_side = schedule.kind == Schedule::kDualPipe && names.size() > 1 &&
                              (names.size() > kMostNamesBetweenWeights || minor_runs < 2 * names.size());
    const bool has_weights = schedule.splits_backward() && !side_by_side && minor_runs > names.size();
    for (size_t i = first; i < end && (runs[first].autograd || is_minor(runs[first])); ++i) {
      // A minor run of the calling thread goes with the backward work that it prepares, or else that it follows.
      const size_t with = runs[i].autograd ? i : i + 1 < end ? i + 1 : i > first ? i - 1 : end;
      if (side_by_side && !runs[i].autograd) {
        segment.forward.Add(runs[i]);
      } else if (with < end) {
        (has_weights && runs[with].small() ? segment.weights : segment.backward).Add(runs[i]);
      }
    }
  }
  return segment;
}

std::vector<Segment> FindSegments(const Layout& layout, const RankTimeline& rank, uint32_t first, uint32_t end) {
  const Digest& digest = rank.digest;
  const uint64_t forward_kernels = SumOverSpans(
      digest, first, end, [](const Span& span) { return span.has(Span::kAutograd) ? 0 : ComputeKernels(span); });
  std::vector<Segment> segments;
  std::vector<ThreadRun> runs;
  const auto end_segment = [&] {
    Segment segment = SortRuns(digest, runs, layout.schedule, forward_kernels / (layout.microbatches * layout.chunks));
    if (!segment.empty()) segments.push_back(std::move(segment));
    runs.clear();
  };
  // The last backward pass's send lies just beyond `end`.
  for (uint32_t index = first; index < digest.spans.size() && (index < end || ComputeKernels(digest.spans[index]) == 0);
       ++index) {
    const Span& span = digest.spans[index];
    if (IsPipelinePhase(rank.labels[index].phase)) {
      end_segment();
      for (const SpanOperation& each : rank.OperationsOf(index)) {
        if (!segments.empty()) segments.back().sends_after += each.function == pb::FUNCTION_SEND && each.large();
      }
    } else if (ComputeKernels(span) > 0) {
      if (runs.empty() || runs.back().autograd != span.has(Span::kAutograd))
        runs.push_back({span.has(Span::kAutograd)});
      runs.back().spans.push_back(index);
      runs.back().kernels += span.kernels;
    }
  }
  end_segment();
  return segments;
}

// Gives a run's spans to passes, in proportion to `weights`. A span is cut only if no end of a span is near.
void DivideSpans(const Digest& digest, const ThreadRun& run, const std::vector<double>& weights,
                 std::span<ChunkedPass> passes) {
  const double scale = Share(run.kernels, std::reduce(weights.begin(), weights.end()));
  double done = 0, until = weights.front() * scale;
  size_t pass = 0;
  for (const uint32_t index : run.spans) {
    const Span& span = digest.spans[index];
    const auto time_at = [&](double kernels) {
      return JobTime{span.start_ns} + std::llround(span.duration_ns * (kernels - done) / span.kernels);
    };
    const double end = done + span.kernels;
    size_t owner = pass;
    for (double from = done, most = 0;; until += weights[++pass] * scale) {
      const double slack = weights[pass] * scale / 4;
      const bool goes_on = pass + 1 == passes.size() || until + std::min(slack, span.kernels / 2.0) >= end;
      const double to = goes_on ? end : until < from + slack && !passes[pass].spans.empty() ? from : until;
      if (to > from) {
        passes[pass].start_ns = std::min(passes[pass].start_ns, time_at(from));
        passes[pass].end_ns = std::max(passes[pass].end_ns, time_at(to));
        if (to - from > most) owner = pass, most = to - from;
      }
      if (goes_on) break;
      from = std::max(from, to);
    }
    passes[owner].spans.push_back(index);
    done = end;
  }
}

// The forward or the backward passes of a step, taken in the schedule's order.
class PassQueue {
 public:
  PassQueue(const Layout& layout, int stage, Phase phase)
      : phase_(phase), order_(PassOrder(layout, stage, phase == Phase::kBackward)), kernels_(layout.chunks) {}

  ScheduledPass At(int offset) const {
    return next_ + offset < order_.size() ? order_[next_ + offset] : ScheduledPass();
  }
  // Of the chunk's last pass whose size was clear; 0 if there was none.
  double KernelsAt(int offset) const { return kernels_[At(offset).chunk]; }

  // Takes `count` passes, and as many more that send nothing as the run's kernels show.
  void Take(const Digest& digest, const ThreadRun& run, int count, std::vector<ChunkedPass>& passes) {
    if (count == 0) return;
    std::vector<double> weights;
    for (int i = 0; i < count; ++i) weights.push_back(KernelsAt(i));
    while (!At(count - 1).sends && !At(count).sends && std::ranges::min(weights) > 0 && KernelsAt(count) > 0 &&
           run.kernels >= std::reduce(weights.begin(), weights.end()) + KernelsAt(count) * 0.75) {
      weights.push_back(KernelsAt(count++));
    }
    // One unknown size is what the others leave.
    const double rest = run.kernels - std::reduce(weights.begin(), weights.end());
    if (count == 1) {
      kernels_[At(0).chunk] = weights[0] = run.kernels;
    } else if (const auto unknown = std::ranges::find(weights, 0); std::ranges::count(weights, 0) == 1 && rest > 0) {
      kernels_[At(unknown - weights.begin()).chunk] = *unknown = rest;
    } else if (unknown != weights.end()) {
      weights.assign(count, 1);
    }
    for (int i = 0; i < count; ++i) passes.push_back({phase_, At(i), At(i).split ? Pass::kInputs : Pass::kAll});
    DivideSpans(digest, run, weights, std::span(passes).last(count));
    next_ += count;
  }

  size_t split_passes() const { return std::ranges::count(order_, true, &ScheduledPass::split); }
  bool is_used_up_exactly() const { return next_ == order_.size(); }

 private:
  const Phase phase_;
  const std::vector<ScheduledPass> order_;
  std::vector<uint64_t> kernels_;  // By chunk.
  size_t next_ = 0;
};

// Each weights' half is that of the oldest pass that lacks one; in a zero-bubble V, of the chunk that has just run.
void NumberWeightsHalves(const Schedule& schedule, std::vector<ChunkedPass>& passes) {
  std::vector<ScheduledPass> pending;
  for (size_t i = 0; i < passes.size(); ++i) {
    if (passes[i].gradients == Pass::kInputs) pending.push_back(passes[i].scheduled);
    if (passes[i].gradients != Pass::kWeights || pending.empty()) continue;
    const int chunk = passes[i - 1].gradients == Pass::kInputs ? passes[i - 1].scheduled.chunk : 1;
    auto own = schedule.kind == Schedule::kZeroBubble && schedule.v_shaped
                   ? std::ranges::find(pending, chunk, &ScheduledPass::chunk)
                   : pending.end();
    if (own == pending.end()) own = pending.begin();
    passes[i].scheduled = *own;
    pending.erase(own);
  }
  if (pending.empty()) return;
  for (ChunkedPass& pass : passes) {
    if (pass.gradients == Pass::kWeights) pass.scheduled = {};
  }
}

}  // namespace

std::vector<ChunkedPass> FindChunkedPasses(const Layout& layout, int stage, const RankTimeline& rank, uint32_t first,
                                           uint32_t end) {
  const Digest& digest = rank.digest;
  std::vector<Segment> segments = FindSegments(layout, rank, first, end);
  PassQueue forward(layout, stage, Phase::kForward), backward(layout, stage, Phase::kBackward);
  const auto busy_ns = [&](const ThreadRun& run) {
    return std::transform_reduce(run.spans.begin(), run.spans.end(), 0.0, std::plus(),
                                 [&](uint32_t span) { return digest.spans[span].busy_ns; });
  };
  double weights_kernels = 0, forward_ns = 0;
  for (const Segment& segment : segments)
    weights_kernels += segment.weights.kernels, forward_ns += busy_ns(segment.forward);
  const double usual_weights_kernels = Share(weights_kernels, backward.split_passes());
  const double usual_forward_ns = forward_ns / (layout.microbatches * layout.chunks);
  std::vector<ChunkedPass> passes;
  ThreadRun begun;
  int pending_halves = 0;
  for (Segment& segment : segments) {
    // Backward work whose result is not sent, although it should be, goes on after the transfer. Where the weights'
    // halves show in no other way, it is one of those.
    begun.Add(segment.backward);
    segment.backward = std::exchange(begun, {});
    if (layout.schedule.splits_backward() && segment.sends_after == 0 && backward.At(0).sends &&
        &segment != &segments.back()) {
      (weights_kernels == 0 ? segment.weights : begun) = std::exchange(segment.backward, {});
    }
    // Scaling a chunk's gradients, or preparing a batch, is no forward pass.
    const bool sends_result = segment.sends_after > 0 && segment.backward.kernels == 0 && !forward.is_used_up_exactly();
    const double least_ns = (forward.is_used_up_exactly() ? 3 : 1) * kLeastPassShare * usual_forward_ns;
    if (!sends_result && busy_ns(segment.forward) < least_ns) segment.forward = {};
    int forwards = segment.forward.kernels > 0, backwards = segment.backward.kernels > 0;
    int unexplained = segment.sends_after / layout.schedule.tensors_per_transfer -
                      (forwards > 0 && forward.At(0).sends) - (backwards > 0 && backward.At(0).sends);
    // A pass that sends nothing runs on into the next. Of two that could have, it is the one with more kernels to
    // spare.
    while (unexplained > 0) {
      const auto spare = [](const PassQueue& queue, int count, const ThreadRun& run) {
        return count == 0 || queue.At(count - 1).sends ? 0
                                                       : Share(run.kernels, count * std::max(queue.KernelsAt(0), 1.0));
      };
      const double in_forward = spare(forward, forwards, segment.forward),
                   in_backward = spare(backward, backwards, segment.backward);
      if (in_forward == 0 && in_backward == 0) break;
      unexplained -= in_forward >= in_backward ? forward.At(forwards++).sends : backward.At(backwards++).sends;
    }
    const size_t before = passes.size();
    forward.Take(digest, segment.forward, forwards, passes);
    backward.Take(digest, segment.backward, backwards, passes);
    pending_halves += std::ranges::count(passes.begin() + before, passes.end(), Pass::kInputs, &ChunkedPass::gradients);
    if (segment.weights.kernels > 0 && pending_halves > 0) {
      const int by_size =
          std::clamp<int>(std::lround(Share(segment.weights.kernels, usual_weights_kernels)), 1, pending_halves);
      const int count = &segment == &segments.back() ? pending_halves : by_size;
      pending_halves -= count;
      passes.insert(passes.end(), count, {Phase::kBackward, {}, Pass::kWeights});
      DivideSpans(digest, segment.weights, std::vector<double>(count, 1), std::span(passes).last(count));
    }
    std::ranges::stable_sort(passes.begin() + before, passes.end(), {}, &ChunkedPass::start_ns);
  }
  if (layout.schedule.splits_backward()) NumberWeightsHalves(layout.schedule, passes);
  for (ChunkedPass& pass : passes) {
    if (!(pass.phase == Phase::kForward ? forward : backward).is_used_up_exactly()) pass.scheduled = {};
  }
  return passes;
}

}  // namespace ndtrace
