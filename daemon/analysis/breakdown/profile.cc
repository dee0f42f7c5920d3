#include "daemon/analysis/breakdown/profile.h"

#include <algorithm>
#include <bit>

#include "base/statistics.h"
#include "daemon/analysis/breakdown/thresholds.h"

namespace ndtrace {
namespace {

constexpr size_t kMaxRangeNames = 256;
constexpr size_t kMaxLinkSamples = 256;

void SampleLink(const Timeline& timeline, size_t index, const RankTimeline& rank, size_t span, RankProfile& profile) {
  const std::span<const SpanOperation> operations = rank.OperationsOf(span);
  const std::span<const Match> matches = rank.MatchesOf(span);
  const SpanLabel& label = rank.labels[span];
  if (!label.matched) return;
  const size_t largest = std::ranges::max_element(operations, {}, &SpanOperation::bytes) - operations.begin();
  if (!operations[largest].large() || matches[largest].state != Match::kWhole) return;
  LinkKey key{matches[largest].group, kNoRank, kNoRank, operations[largest].function, 0};
  if (label.phase == Phase::kAllToAll || label.phase == Phase::kEpAllToAll) {
    key.function = pb::FUNCTION_ALL_TO_ALL;
    if (label.waited_for != index) return;
  } else if (IsPointToPoint(key.function)) {
    // Only a receive that was waiting for its send times the link: otherwise the data may have arrived before it.
    const auto is_receive = [](const SpanOperation& each) { return each.function == pb::FUNCTION_RECV; };
    const size_t receive = std::ranges::find_if(operations, is_receive) - operations.begin();
    if (receive == operations.size() || label.waited_for == index) return;
    if (matches[receive].waited_for != label.waited_for) return;
    const bool ring = label.phase == Phase::kCpExchange;
    if (!ring && std::ranges::count(matches, matches[receive].peer, &Match::peer) != matches.size()) return;
    key = {key.group, GlobalRank{matches[receive].peer}, GlobalRank{timeline.ranks[index].rank}, pb::FUNCTION_SEND};
  } else if (!NeedsEveryRank(key.function) || label.waited_for != index) {
    return;  // The last to arrive does not wait, so its time needs no other rank's clock.
  }
  const std::optional<Bandwidth> bandwidth = timeline.BandwidthOf(rank, span);
  if (!bandwidth || bandwidth->algorithm <= 0) return;
  const double seconds = rank.TransferNs(span) / 1e9;
  key.log2_bytes = std::bit_width(static_cast<uint64_t>(bandwidth->algorithm * seconds * 1.2));
  LinkSamples& samples = profile.links[key];
  if (samples.ns_per_byte.size() == kMaxLinkSamples) return;
  samples.ns_per_byte.push_back(1e9 / bandwidth->algorithm);
  samples.bytes += bandwidth->algorithm * seconds;
  samples.bus_bytes += bandwidth->bus * seconds;
}

bool IsGradientReduction(Phase phase) { return phase == Phase::kGradsAllReduce || phase == Phase::kGradsReduceScatter; }

// How long the GPU did nothing but wait for a peer in this span, whatever the two clocks' errors were.
double CertainWaitNs(const Timeline& timeline, size_t own, const RankTimeline& rank, size_t span) {
  const SpanLabel& label = rank.labels[span];
  if (label.wait_ns == 0 || label.waited_for < 0) return 0;
  double wait_ns = DivideExposedTime(timeline, own, rank.digest.spans[span], label).waited_ns;
  for (const size_t index : {own, static_cast<size_t>(label.waited_for)})
    wait_ns -= static_cast<double>(timeline.clocks[index].bound_ns.value_or(kMaxDuration));
  return std::max(wait_ns, 0.0);
}

double HostBusyNs(const std::vector<Span>& spans, const RankStep& step) {
  double busy_ns = 0, delays_ns = 0;
  int64_t done_ns = -kMaxTime;
  for (uint32_t index = std::max(step.first_span, 1U); index < step.end_span; ++index) {
    const Span &before = spans[index - 1], &span = spans[index];
    done_ns = std::max(done_ns, before.end_ns());
    delays_ns += span.launch_delay_ns;
    if (before.launch_ns == 0 || span.launch_ns == 0) continue;
    // A host that launches only when all its work is done has waited for that, but may have been slow in its last span.
    const int64_t own_ns = before.communicates() ? 0 : before.duration_ns;
    const int64_t from_ns = span.launch_ns >= done_ns ? std::max(done_ns - own_ns, before.launch_ns) : before.launch_ns;
    busy_ns += std::max<int64_t>(span.launch_ns - from_ns, 0);
  }
  // With a full queue, launches block, and that wait cannot be told from work.
  return delays_ns > kThresholds.full_queue_kernels * (step.end_ns - step.start_ns) ? 0 : busy_ns;
}

// For the reductions among spans `first` to `end`, which hold no forward work.
ExposedReductions ExplainReductions(const Timeline& timeline, size_t own, const RankTimeline& rank, uint32_t first,
                                    uint32_t end) {
  const std::vector<Span>& spans = rank.digest.spans;
  const auto is_backward = [&](uint32_t index) { return rank.labels[index].phase == Phase::kBackward; };
  double left_ns = 0;  // Backward work that was launched after the span at hand.
  int64_t backward_end_ns = -kMaxTime;
  for (uint32_t index = first; index < end; ++index) {
    if (!is_backward(index) || spans[index].kernels == 0) continue;
    left_ns += spans[index].busy_ns;
    backward_end_ns = std::max(backward_end_ns, spans[index].end_ns());
  }
  ExposedReductions reductions;
  if (left_ns == 0) return reductions;
  auto& [last_ns, outlast_ns, beside_ns] = reductions.ns;
  const double negligible_ns = kThresholds.negligible_backward_share * left_ns;
  double hidden_ns = 0, could_hide_ns = 0, early_ns = 0;
  for (uint32_t index = first; index < end; ++index) {
    const Span& span = spans[index];
    if (is_backward(index)) left_ns -= span.busy_ns;
    if (!IsGradientReduction(rank.labels[index].phase)) continue;
    reductions.count += 1;
    const double exposed_ns = span.exposed_ns - DivideExposedTime(timeline, own, span, rank.labels[index]).waited_ns;
    if (left_ns <= negligible_ns) {
      last_ns += exposed_ns;
      continue;
    }
    const double after_ns = std::clamp<double>(span.end_ns() - backward_end_ns, 0, std::max(exposed_ns, 0.0));
    outlast_ns += after_ns, beside_ns += exposed_ns - after_ns;
    hidden_ns += span.hidden_ns, early_ns += span.duration_ns, could_hide_ns = std::max(could_hide_ns, left_ns);
  }
  if (hidden_ns < kThresholds.no_overlap_share * std::min(could_hide_ns, early_ns)) {
    beside_ns += std::exchange(outlast_ns, 0);  // They began only when the backward pass had ended.
  } else if (outlast_ns > negligible_ns) {
    outlast_ns += std::exchange(last_ns, 0);  // The last ones were queued, so an earlier launch would not help them.
  }
  return reductions;
}

// Whether this is a gradient reduction with more of its backward pass launched on another stream. That work does not
// need the reduced gradients, so the two could overlap.
bool CouldOverlap(const RankTimeline& rank, size_t index) {
  const std::vector<Span>& spans = rank.digest.spans;
  const SpanLabel& label = rank.labels[index];
  if (!IsGradientReduction(label.phase)) return false;
  size_t next = index + 1;
  while (next < spans.size() && (spans[next].communicates() || spans[next].kernels == 0)) ++next;
  return next < spans.size() && label.during == Phase::kBackward && rank.labels[next].phase == Phase::kBackward &&
         rank.labels[next].microbatch == label.microbatch && spans[next].stream != spans[index].stream &&
         spans[next].launch_ns != 0 && spans[next].launch_ns < spans[index].start_ns + spans[index].duration_ns / 2 &&
         kThresholds.max_reduction_over_compute * spans[next].busy_ns > spans[index].duration_ns - label.wait_ns &&
         spans[next].kernels > 1;
}

void AddPasses(const Timeline& timeline, const RankTimeline& rank, RankProfile& profile) {
  for (const Pass& pass : rank.passes) {
    if (pass.step < 0 && !timeline.steps.empty()) continue;
    const int64_t span_ns = pass.end_ns - pass.start_ns;
    PhaseTotal& total = profile.phases[static_cast<int>(pass.phase)];
    ++total.count;
    total.total_ns += span_ns;
    if (pass.step >= 0 && !timeline.steps[pass.step].steady()) continue;
    profile.phase_ns[static_cast<int>(pass.phase)] += span_ns;
    if (pass.microbatch < 0) continue;
    profile.microbatches.resize(std::max<size_t>(profile.microbatches.size(), pass.microbatch + 1));
    PassProfile& own = profile.microbatches[pass.microbatch][pass.phase == Phase::kBackward];
    own.count += 1;
    own.span_ns += span_ns;
    for (uint32_t span = pass.first_span; span < pass.end_span; ++span) {
      own.gpu_ns += rank.digest.spans[span].busy_ns;
      own.host_gap_ns += rank.digest.spans[span].idle_host_ns;
    }
  }
}

}  // namespace

std::vector<int> SteadySteps(const Timeline& timeline) {
  std::vector<int> steps;
  for (int step = 0; step < timeline.steps.size(); ++step) {
    if (timeline.steps[step].steady()) steps.push_back(step);
  }
  return steps;
}

RankProfiler::RankProfiler(const Timeline& timeline, size_t index) : timeline_(timeline), index_(index) {
  profile_.steps.resize(timeline.steps.size());
  std::vector<int64_t> durations_ns;
  for (const int step : SteadySteps(timeline)) durations_ns.push_back(timeline.steps[step].duration_ns);
  ordinary_gap_ns_ = kThresholds.ordinary_gap_share * Median(std::move(durations_ns));
}

void RankProfiler::AddHostDelays(const RankTimeline& rank, const RankStep& step) {
  StepProfile& own = profile_.steps[step.step];
  const std::vector<Span>& spans = rank.digest.spans;
  const bool pauses_end_spans = timeline_.ranks[index_].head().method() >= kFirstMethodWithCopies;
  std::vector<double> gaps_ns;  // By span of the step: how long the GPU waited for its first launch.
  double unspent_ns = 0;        // The host's delay since the last matched operation.
  int64_t busy_until_ns = step.start_ns;
  for (uint32_t index = step.first_span; index < step.end_span; ++index) {
    const Span& span = spans[index];
    const int64_t before_ns = std::max<int64_t>(span.start_ns - busy_until_ns, 0);
    gaps_ns.push_back(pauses_end_spans ? std::min(before_ns, span.idle_host_ns) : span.idle_host_ns);
    busy_until_ns = std::max(busy_until_ns, span.end_ns());
    own.paused_ns += std::max(gaps_ns.back() - ordinary_gap_ns_, 0.0);
    unspent_ns += span.idle_host_ns;
    if (!rank.labels[index].matched) continue;
    own.late_ns += std::max(std::exchange(unspent_ns, 0) - CertainWaitNs(timeline_, index_, rank, index), 0.0);
  }
  own.late_ns += unspent_ns;
  own.host_busy_ns = HostBusyNs(spans, step);

  auto pass = std::ranges::lower_bound(rank.passes, step.first_span, {}, &Pass::first_span);
  for (; pass != rank.passes.end() && pass->end_span <= step.end_span; ++pass) {
    const auto blocks_of = [&](uint32_t index) { return spans[index].communicates() ? 0 : spans[index].blocks; };
    uint64_t blocks = 0, done = 0;
    for (uint32_t index = pass->first_span; index < pass->end_span; ++index) blocks += blocks_of(index);
    if (!pass_blocks_.insert(blocks).second) continue;
    for (uint32_t index = pass->first_span; index < pass->end_span; done += blocks_of(index++)) {
      const double gap_ns = gaps_ns[index - step.first_span];
      if (gap_ns > ordinary_gap_ns_ && done > kThresholds.begun_pass_share * blocks) own.new_shape_ns += gap_ns;
    }
  }
}

// Reductions belong to the backward work before them, up to the next forward work.
void RankProfiler::AddReductions(const RankTimeline& rank, const RankStep& step) {
  uint32_t first = step.first_span;
  for (uint32_t index = first; index <= step.end_span; ++index) {
    if (index < step.end_span && rank.labels[index].phase != Phase::kForward) continue;
    if (index > first) profile_.reductions.Add(ExplainReductions(timeline_, index_, rank, first, index), 1);
    first = index + 1;
  }
}

void RankProfiler::AddRanges(const RankTimeline& rank) {
  const auto before = std::exchange(last_ranges_, {});
  for (const ProjectedRange& projected : rank.ranges) {
    const Range& range = rank.digest.ranges[projected.range];
    std::string name = rank.digest.range_names[range.name];
    // "step 12" and "step 13" are one timer.
    if (const size_t last = name.find_last_not_of("0123456789"); last != std::string::npos && last + 1 < name.size()) {
      if (name[last] == ' ' || name[last] == '#') name.erase(last);
    }
    if (profile_.ranges.size() == kMaxRangeNames && !profile_.ranges.contains(name)) continue;
    RangeTotal& total = profile_.ranges[name];
    const std::tuple key(range.begin_ns, range.duration_ns, range.thread, range.name);
    auto& [start_ns, end_ns] = last_ranges_[key] = {projected.start_ns, projected.end_ns};
    if (const auto begun = before.find(key); begun != before.end()) {
      start_ns = std::min(start_ns, begun->second.first);
      end_ns = std::max(end_ns, begun->second.second);
      total.gpu_span_ns -= begun->second.second - begun->second.first;
    } else {
      ++total.count;
      total.host_ns += range.duration_ns;
    }
    total.gpu_span_ns += end_ns - start_ns;
    total.gpu_busy_ns += projected.busy_ns;
  }
}

void RankProfiler::AddSpan(const RankTimeline& rank, size_t index) {
  const SpanLabel& label = rank.labels[index];
  if (label.step < 0 && !timeline_.steps.empty()) return;
  Span span = rank.digest.spans[index];
  if (!timeline_.capabilities.every_kernel) span.idle_host_ns = span.idle_stream_ns = 0, span.blocks = 0;
  if (!timeline_.capabilities.launches) span.launch_delay_ns = 0;
  const ExposedTime exposed = DivideExposedTime(timeline_, index_, span, label);
  const int phase = static_cast<int>(label.phase);
  if (span.communicates()) {
    PhaseTotal& total = profile_.phases[phase];
    total = {total.count + span.count(), total.total_ns + span.duration_ns, total.wait_ns + label.wait_ns,
             total.exposed_ns + span.exposed_ns};
  }
  if (label.step >= 0) {
    StepProfile& step = profile_.steps[label.step];
    step.time.AddSpan(span, label.axis, exposed);
    if (!span.communicates()) step.blocks += span.blocks, step.kernels += span.kernels;
    if (!timeline_.steps[label.step].steady()) return;
  } else {
    profile_.time.AddSpan(span, label.axis, exposed);
  }
  const int part = IsPipelinePhase(label.phase) ? kPipelinePart : static_cast<int>(label.during);
  profile_.parts[part].AddSpan(span, label.axis, exposed);
  profile_.launch_delay_ns += span.launch_delay_ns;
  kernels_ += span.launch_ns != 0 ? span.kernels : 0;
  if (!span.communicates()) return;
  profile_.phase_ns[phase] += span.duration_ns;
  profile_.phase_exposed_ns[phase] += span.exposed_ns;
  SampleLink(timeline_, index_, rank, index, profile_);
  if (timeline_.capabilities.launches && CouldOverlap(rank, index)) {
    profile_.overlappable_ns += span.duration_ns - exposed.waited_ns;  // No compute could hide a straggler.
    profile_.overlappable_hidden_ns += span.hidden_ns;
  }
}

void RankProfiler::Add(const RankTimeline& rank) {
  for (const RankStep& step : rank.steps) {
    // Steps that were laid end to end have artificial gaps between them, which a rank's own bounds would include.
    const int64_t duration_ns =
        timeline_.capabilities.continuous_time ? step.end_ns - step.start_ns : timeline_.steps[step.step].duration_ns;
    profile_.steps[step.step] = {true, static_cast<double>(duration_ns)};
    if (!timeline_.capabilities.every_kernel) continue;
    AddHostDelays(rank, step);
    if (timeline_.steps[step.step].steady()) AddReductions(rank, step);
  }
  for (size_t span = 0; span < rank.labels.size(); ++span) AddSpan(rank, span);
  AddPasses(timeline_, rank, profile_);
  AddRanges(rank);
}

RankProfile RankProfiler::Finish() && {
  std::vector<int> steady = SteadySteps(timeline_);
  std::erase_if(steady, [&](int step) { return !profile_.steps[step].present; });
  const double weight = 1.0 / std::max<size_t>(steady.size(), 1);
  for (Breakdown& part : profile_.parts) part.Add(std::exchange(part, {}), weight);
  for (double& ns : profile_.phase_ns) ns *= weight;
  for (double& ns : profile_.phase_exposed_ns) ns *= weight;
  profile_.reductions.Add(std::exchange(profile_.reductions, {}), weight);
  profile_.overlappable_ns *= weight;
  profile_.overlappable_hidden_ns *= weight;
  profile_.launch_delay_ns = Share(profile_.launch_delay_ns, kernels_);

  const pb::DigestHead& head = timeline_.ranks[index_].head();
  profile_.span_ns = head.last_end_ns() - head.first_start_ns();
  profile_.overlap_ratio = timeline_.ranks[index_].overlap_ratio();
  if (timeline_.steps.empty()) profile_.duration_ns = profile_.span_ns;
  const bool gaps_are_waits = !timeline_.capabilities.every_kernel;
  for (StepProfile& step : profile_.steps) {
    if (!gaps_are_waits || !step.present) continue;
    const double gap_ns = std::max(step.duration_ns - step.time.total(), 0.0);
    (timeline_.mesh.size(kPp) > 1 ? step.time.bubble : step.time.wait[kDp]) += gap_ns;
  }
  for (const int step : steady) {
    profile_.time.Add(profile_.steps[step].time, weight);
    profile_.duration_ns += weight * profile_.steps[step].duration_ns;
  }
  if (gaps_are_waits) profile_.parts[kPipelinePart].bubble = profile_.time.bubble;
  return std::move(profile_);
}

}  // namespace ndtrace
