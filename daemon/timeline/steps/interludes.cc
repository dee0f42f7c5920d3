// Evaluations and checkpoints lie between one step's last backward pass and the next one's first. That stretch is
// compared with the usual one, taken from the lower quartile so that up to three in four may be unusual.

#include "daemon/timeline/steps/interludes.h"

#include <algorithm>

#include "base/statistics.h"

namespace ndtrace {
namespace {

constexpr double kUsualQuantile = 0.25;
// An evaluation adds at least this share of the kernels and the compute that precede a step's first backward pass.
constexpr double kLeastEvaluation = 0.5;
// Less than this share of a step's time is no pause, and of its compute no work of its own.
constexpr double kNoticeableShare = 0.1;

// Where two steps meet. `first` follows the last backward pass, `middle` ends the earlier step, and `end` is the later
// one's first backward work. Where backward passes cannot be seen, the optimizer stands in.
struct Junction {
  uint32_t first, update_end, middle, end;
  uint64_t kernels;
  uint64_t to_host_bytes;
};

class InterludeFinder {
 public:
  InterludeFinder(const Digest& digest, std::span<const Declaration> declarations, const StepList& steps)
      : digest_(digest), declarations_(declarations), steps_(steps) {
    std::vector<int64_t> durations_ns;
    std::vector<std::pair<uint64_t, size_t>> kernels;
    std::vector<uint64_t> bytes;
    for (size_t step = 1; step < steps.size(); ++step) {
      junctions_.push_back(FindJunction(steps[step - 1], steps[step]));
      durations_ns.push_back(steps[step].end_ns - steps[step].start_ns);
      kernels.emplace_back(junctions_.back().kernels, step);
      bytes.push_back(junctions_.back().to_host_bytes);
    }
    usual_step_ = Quantile(kernels, kUsualQuantile).second;
    usual_bytes_ = Quantile(bytes, kUsualQuantile);
    pause_ns_ = kNoticeableShare * Median(durations_ns);
    const StepBounds::Step& step = steps[usual_step_];
    step_busy_ns_ = Busy(step.first_span, step.end_span);
    ForEachSpan(digest, step.first_span, step.end_span,
                [&](uint32_t /*span*/, std::span<const SpanOperation> operations) {
                  for (const SpanOperation& each : operations)
                    least_checkpoint_bytes_ = std::max(least_checkpoint_bytes_, each.bytes);
                });
  }

  std::optional<RankInterlude> Before(size_t step) const {
    const Junction& junction = junctions_[step - 1];
    RankInterlude found{.first_span = junction.end, .end_span = junction.first};
    const auto cover = [&](uint32_t first, uint32_t end) {
      found.first_span = std::min(found.first_span, first), found.end_span = std::max(found.end_span, end);
    };
    uint32_t work_first = junction.middle, work_end = junction.middle;
    if (HasEvaluation(step)) std::tie(work_first, work_end) = FindEvaluation(junction);
    if (work_first < work_end) {
      found.evaluation_ns = StartOf(work_first);
    } else {
      work_first = junction.middle, work_end = steps_[step].first_span;
      found.has_other_work = Share(Busy(work_first, work_end), step_busy_ns_) >= kNoticeableShare;
    }
    if (!found.is_only_a_pause()) cover(work_first, work_end);

    // Copies and pauses count before and after that work, up to the step's own forward pass.
    const int64_t little_ns =
        std::min<int64_t>(kNoticeableShare * Busy(usual().middle, usual().end), kNoticeableShare * step_busy_ns_);
    uint32_t busy_first = work_first, busy_end = work_end, end = work_end;
    for (int64_t ns = 0; busy_first < busy_end && (ns += digest_.spans[busy_first].busy_ns) <= little_ns;) ++busy_first;
    for (int64_t ns = 0; busy_first < busy_end && (ns += digest_.spans[busy_end - 1].busy_ns) <= little_ns;) --busy_end;
    for (int64_t ns = 0;
         end + 1 < steps_[step].end_span && end < junction.end && (ns += digest_.spans[end].busy_ns) <= little_ns;)
      ++end;
    const uint32_t first = std::min(junction.update_end, work_first);
    const uint64_t bytes = ToHost(first, busy_first) + ToHost(busy_end, end);
    const bool saves = bytes >= std::max(2 * usual_bytes_, usual_bytes_ + least_checkpoint_bytes_);
    ForEachSpan(digest_, first, end + 1, [&](uint32_t index, std::span<const SpanOperation> operations) {
      const Span& span = digest_.spans[index];
      if (index >= busy_first && index < busy_end) return;
      if (span.idle_host_ns + span.idle_stream_ns >= pause_ns_) cover(index, index);
      if (index == end) return;
      if (span.exposed_ns >= pause_ns_ && std::ranges::none_of(operations, &SpanOperation::large))
        cover(index, index + 1);
      if (!saves || span.to_host_bytes < kLargeCopyBytes / 16) return;
      cover(index, index + 1);
      if (!found.checkpoint_ns) found.checkpoint_ns = StartOf(index);
    });
    if (found.first_span > found.end_span) return std::nullopt;

    found.first_span = std::min(found.first_span, junction.middle);
    found.end_span = std::max(found.end_span, junction.middle);
    found.start_ns = LastEnd(steps_[step - 1].first_span, found.first_span, steps_[step - 1].start_ns);
    found.end_ns = std::max(LastEnd(found.first_span, found.end_span, found.start_ns), StartOf(found.end_span));
    return found;
  }

 private:
  const Junction& usual() const { return junctions_[usual_step_ - 1]; }
  JobTime StartOf(uint32_t span) const { return JobTime{digest_.spans[span].start_ns}; }
  int64_t Busy(uint32_t first, uint32_t end) const { return SumOverSpans(digest_, first, end, &Span::busy_ns); }
  uint64_t Kernels(uint32_t first, uint32_t end) const { return SumOverSpans(digest_, first, end, ComputeKernels); }
  uint64_t ToHost(uint32_t first, uint32_t end) const {
    return SumOverSpans(digest_, first, end, &Span::to_host_bytes);
  }
  bool IsBackwardAt(uint32_t span) const { return IsBackward(digest_.spans[span], declarations_[span]); }
  bool IsOptimizerAt(uint32_t span) const { return digest_.spans[span].kind == Span::kOptimizer; }

  JobTime LastEnd(uint32_t first, uint32_t end, JobTime least) const {
    for (uint32_t span = first; span < end; ++span) least = std::max(least, JobTime{digest_.spans[span].end_ns()});
    return least;
  }

  Junction FindJunction(const StepBounds::Step& earlier, const StepBounds::Step& later) const {
    uint32_t first = earlier.end_span, update_end = 0, end = later.first_span, update = 0;
    for (; first > earlier.first_span && !IsBackwardAt(first - 1); --first) {
      if (update_end == 0 && IsOptimizerAt(first - 1)) update_end = first;
    }
    for (; end < later.end_span && !IsBackwardAt(end); ++end) {
      if (update == 0 && IsOptimizerAt(end)) update = end;
    }
    if (update_end == 0) update_end = earlier.end_span;
    if (first == earlier.first_span) first = update_end;
    if (end == later.end_span) end = std::max(update, later.first_span);
    return {first, update_end, earlier.end_span, end, Kernels(first, end), ToHost(update_end, end)};
  }

  // A step with more data has more work after its first backward kernel too, which is taken off.
  bool HasEvaluation(size_t step) const {
    const Junction& junction = junctions_[step - 1];
    const double forward = Kernels(usual().middle, usual().end), forward_ns = Busy(usual().middle, usual().end);
    const double more = Share(static_cast<double>(junction.kernels) - usual().kernels, forward);
    if (more < kLeastEvaluation) return false;
    // A job's first update also makes the optimizer's state.
    if (step == 1 && Kernels(junction.update_end, junction.end) < (1 + kLeastEvaluation) * forward) return false;
    for (uint32_t span = junction.first; span < junction.end; ++span) {
      if (IsBackwardAt(span)) return false;
    }
    const double rest =
        Share(Kernels(junction.end, steps_[step].end_span), Kernels(usual().end, steps_[usual_step_].end_span));
    return more - std::max(rest - 1, 0.0) >= kLeastEvaluation &&
           Share(Busy(junction.first, junction.end) - Busy(usual().first, usual().end), forward_ns) >=
               kLeastEvaluation / 2;
  }

  // What is left between the usual end of a step and the usual beginning, which are counted off in kernels.
  std::pair<uint32_t, uint32_t> FindEvaluation(const Junction& junction) const {
    struct Allowance {
      int64_t kernels, operations;

      bool Take(const Span& span) {
        if (span.communicates()) return --operations >= 0;
        kernels -= span.kernels;
        return 2 * kernels + span.kernels >= 0;
      }
    };
    const auto allowance = [&](uint32_t first, uint32_t end) {
      return Allowance{static_cast<int64_t>(Kernels(first, end)),
                       SumOverSpans(digest_, first, end, &Span::communicates)};
    };
    uint32_t first = junction.first, end = junction.end;
    for (Allowance left = allowance(usual().first, usual().middle);
         first < junction.middle && left.Take(digest_.spans[first]);)
      ++first;
    for (Allowance left = allowance(usual().middle, usual().end);
         end > junction.middle && left.Take(digest_.spans[end - 1]);)
      --end;
    return {first, end};
  }

  const Digest& digest_;
  const std::span<const Declaration> declarations_;
  const StepList& steps_;
  std::vector<Junction> junctions_;  // Entry i lies before step i + 1.
  size_t usual_step_ = 0;
  uint64_t usual_bytes_ = 0;
  int64_t pause_ns_ = 0;
  int64_t step_busy_ns_ = 0;
  uint64_t least_checkpoint_bytes_ = kLargeCopyBytes;  // A model is no smaller than its largest collective.
};

}  // namespace

StepList JoinedWithInterludes(const Digest& digest, std::span<const Declaration> declarations, StepList steps) {
  if (steps.size() < 2) return steps;
  const InterludeFinder finder(digest, declarations, steps);
  StepList joined = steps;
  for (size_t step = 1; step < steps.size(); ++step) {
    joined[step].before = finder.Before(step);
    joined[step].first_span = steps[step - 1].end_span;
    joined[step].start_ns = steps[step - 1].end_ns;
  }
  return joined;
}

}  // namespace ndtrace
