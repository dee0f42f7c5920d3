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
    const bool side_by_side = schedule.kind == Schedule::kDualPipe && names.size() > kMostNamesBetweenWeights;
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

// Gives a run's spans to passes, in proportion to `weights`.
void DivideSpans(const Digest& digest, const ThreadRun& run, const std::vector<double>& weights,
                 std::span<ChunkedPass> passes) {
  const double scale = Share(run.kernels, std::reduce(weights.begin(), weights.end()));
  double kernels = 0, until = weights.front() * scale;
  size_t pass = 0;
  for (const uint32_t span : run.spans) {
    while (pass + 1 < passes.size() && kernels + digest.spans[span].kernels / 2.0 > until)
      until += weights[++pass] * scale;
    passes[pass].spans.push_back(span);
    kernels += digest.spans[span].kernels;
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
  // Of the chunk's last pass that stood alone; 0 if there was none.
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
    if (std::ranges::min(weights) == 0) weights.assign(count, 1);
    if (count == 1) kernels_[At(0).chunk] = run.kernels;
    for (int i = 0; i < count; ++i) passes.push_back({phase_, At(i)});
    DivideSpans(digest, run, weights, std::span(passes).last(count));
    next_ += count;
  }

  bool is_used_up_exactly() const { return next_ == order_.size(); }

 private:
  const Phase phase_;
  const std::vector<ScheduledPass> order_;
  std::vector<uint64_t> kernels_;  // By chunk.
  size_t next_ = 0;
};

// Under DualPipe only some backward passes are split, and those have fewer kernels than their chunk's others. Each
// weights' half is the oldest one's that lacks it; in a zero-bubble V, that of the chunk that has just run.
void PairHalves(const Digest& digest, const Layout& layout, int stage, std::vector<ChunkedPass>& passes) {
  const auto kernels = [&](const ChunkedPass* pass) {
    return std::transform_reduce(pass->spans.begin(), pass->spans.end(), 0.0, std::plus(),
                                 [&](uint32_t span) { return digest.spans[span].kernels; });
  };
  std::vector<ChunkedPass*> split;
  std::vector<double> most(layout.chunks);
  for (ChunkedPass& pass : passes) {
    if (pass.phase != Phase::kBackward || pass.gradients == Pass::kWeights) continue;
    split.push_back(&pass);
    most[pass.scheduled.chunk] = std::max(most[pass.scheduled.chunk], kernels(&pass));
  }
  // The model's first chunk needs no gradient of its inputs, so PyTorch runs it whole.
  std::ranges::stable_sort(split, {}, [&](const ChunkedPass* pass) {
    return stage == 0 && pass->scheduled.chunk == 0 ? 2 : Share(kernels(pass), most[pass->scheduled.chunk]);
  });
  const size_t halves = std::ranges::count(passes, Pass::kWeights, &ChunkedPass::gradients);
  const bool all_are_split = layout.schedule.kind == Schedule::kZeroBubble;
  for (size_t i = 0; i < split.size(); ++i) {
    const bool whole = stage == 0 && split[i]->scheduled.chunk == 0;
    if (i < halves || (all_are_split && !whole)) split[i]->gradients = Pass::kInputs;
  }
  std::vector<ScheduledPass> pending;
  for (size_t i = 0; i < passes.size(); ++i) {
    if (passes[i].gradients == Pass::kInputs) pending.push_back(passes[i].scheduled);
    if (passes[i].gradients != Pass::kWeights || pending.empty()) continue;
    const int chunk = passes[i - 1].gradients == Pass::kInputs ? passes[i - 1].scheduled.chunk : 1;
    auto own = all_are_split && layout.schedule.v_shaped ? std::ranges::find(pending, chunk, &ScheduledPass::chunk)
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
  std::vector<uint64_t> weights_kernels;
  for (const Segment& segment : segments) {
    if (segment.weights.kernels > 0) weights_kernels.push_back(segment.weights.kernels);
  }
  const uint64_t usual_weights_kernels = Median(weights_kernels);
  PassQueue forward(layout, stage, Phase::kForward), backward(layout, stage, Phase::kBackward);
  std::vector<ChunkedPass> passes;
  for (Segment& segment : segments) {
    // A backward pass whose result is not sent, although it should be, is the weights' half of an earlier one.
    if (layout.schedule.splits_backward() && segment.sends_after == 0 && backward.At(0).sends) {
      segment.weights.Add(std::exchange(segment.backward, {}));
      std::ranges::sort(segment.weights.spans);
    }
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
    if (segment.weights.kernels > 0) {
      const int count = std::max<int>(std::lround(Share(segment.weights.kernels, usual_weights_kernels)), 1);
      passes.insert(passes.end(), count, {Phase::kBackward, {}, Pass::kWeights});
      DivideSpans(digest, segment.weights, std::vector<double>(count, 1), std::span(passes).last(count));
    }
    std::stable_sort(passes.begin() + before, passes.end(), [](const ChunkedPass& a, const ChunkedPass& b) {
      return (a.spans.empty() ? 0 : a.spans.front()) < (b.spans.empty() ? 0 : b.spans.front());
    });
  }
  if (layout.schedule.splits_backward()) PairHalves(digest, layout, stage, passes);
  for (ChunkedPass& pass : passes) {
    if (!(pass.phase == Phase::kForward ? forward : backward).is_used_up_exactly()) pass.scheduled = {};
  }
  return passes;
}

}  // namespace ndtrace
