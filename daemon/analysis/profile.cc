#include "daemon/analysis/profile.h"

#include <algorithm>
#include <bit>

#include "base/statistics.h"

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
  LinkKey key{matches[largest].group, -1, -1, operations[largest].function, 0};
  const int own = timeline.ranks[index].rank;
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
    key = {key.group, matches[receive].peer, own, pb::FUNCTION_SEND};
  } else if (!NeedsEveryRank(key.function) || label.waited_for != index) {
    return;  // The last to arrive does not wait, so its time needs no other rank's clock.
  }
  const std::optional<Bandwidth> bandwidth = timeline.BandwidthOf(rank, span);
  if (!bandwidth || bandwidth->algorithm <= 0) return;
  const double seconds = static_cast<double>(rank.digest.spans[span].duration_ns - label.wait_ns) / 1e9;
  key.log2_bytes = std::bit_width(static_cast<uint64_t>(bandwidth->algorithm * seconds * 1.2));
  LinkSamples& samples = profile.links[key];
  if (samples.ns_per_byte.size() == kMaxLinkSamples) return;
  samples.ns_per_byte.push_back(1e9 / bandwidth->algorithm);
  samples.bytes += bandwidth->algorithm * seconds;
  samples.bus_bytes += bandwidth->bus * seconds;
}

// Nothing in a backward pass needs the gradients that it has already produced.
bool CouldOverlap(const RankTimeline& rank, size_t index) {
  const std::vector<Span>& spans = rank.digest.spans;
  const SpanLabel& label = rank.labels[index];
  if (label.phase != Phase::kGradsAllReduce && label.phase != Phase::kGradsReduceScatter) return false;
  size_t next = index + 1;
  while (next < spans.size() && (spans[next].communicates() || spans[next].kernels == 0)) ++next;
  return next < spans.size() && label.during == Phase::kBackward && rank.labels[next].phase == Phase::kBackward &&
         rank.labels[next].microbatch == label.microbatch && spans[next].stream != spans[index].stream &&
         spans[next].launch_ns != 0 && spans[next].launch_ns < spans[index].start_ns + spans[index].duration_ns / 2 &&
         // What is left at the end of a pass is the bookkeeping that waits for the reductions.
         20 * spans[next].busy_ns > spans[index].duration_ns - label.wait_ns && spans[next].kernels > 1;
}

void AddPasses(const Timeline& timeline, const RankTimeline& rank, double weight, RankProfile& profile) {
  for (const Pass& pass : rank.passes) {
    if (pass.step < 0 && !timeline.steps.empty()) continue;
    const int64_t span_ns = pass.end_ns - pass.start_ns;
    PhaseTotal& total = profile.phases[static_cast<int>(pass.phase)];
    ++total.count;
    total.total_ns += span_ns;
    if (pass.step >= 0 && timeline.steps[pass.step].warm_up) continue;
    profile.phase_ns[static_cast<int>(pass.phase)] += weight * span_ns;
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

void AddRanges(const RankTimeline& rank, RankProfile& profile) {
  for (const ProjectedRange& projected : rank.ranges) {
    const Range& range = rank.digest.ranges[projected.range];
    std::string name = rank.digest.range_names[range.name];
    // "step 12" and "step 13" are one timer.
    if (const size_t last = name.find_last_not_of("0123456789"); last != std::string::npos && last + 1 < name.size()) {
      if (name[last] == ' ' || name[last] == '#') name.erase(last);
    }
    if (profile.ranges.size() == kMaxRangeNames && !profile.ranges.contains(name)) continue;
    RangeTotal& total = profile.ranges[name];
    total = {total.count + 1, total.host_ns + range.duration_ns,
             total.gpu_span_ns + projected.end_ns - projected.start_ns, total.gpu_busy_ns + projected.busy_ns};
  }
}

// Between sampled steps lie artificial gaps, and within one a worker is idle while it waits.
void CountGapsAsWaits(const Timeline& timeline, StepProfile& step, double step_ns) {
  step.duration_ns = step_ns;
  (timeline.mesh.size(kPp) > 1 ? step.time.bubble : step.time.wait[kDp]) += std::max(step_ns - step.time.total(), 0.0);
}

}  // namespace

std::vector<int> SteadySteps(const Timeline& timeline) {
  std::vector<int> steps;
  for (int step = 0; step < timeline.steps.size(); ++step) {
    if (!timeline.steps[step].warm_up) steps.push_back(step);
  }
  return steps;
}

RankProfile ProfileRank(const Timeline& timeline, size_t index, const RankTimeline& rank) {
  RankProfile profile{std::vector<StepProfile>(timeline.steps.size())};
  int steady = 0;
  for (const RankStep& step : rank.steps) {
    profile.steps[step.step] = {true, static_cast<double>(step.end_ns - step.start_ns)};
    steady += !timeline.steps[step.step].warm_up;
  }
  const double weight = 1.0 / std::max(steady, 1);
  const bool sampled = IsSampled(timeline);
  double kernels = 0;
  for (size_t i = 0; i < rank.labels.size(); ++i) {
    const SpanLabel& label = rank.labels[i];
    if (label.step < 0 && !timeline.steps.empty()) continue;
    Span span = rank.digest.spans[i];
    if (sampled) span.idle_host_ns = span.idle_stream_ns = span.launch_delay_ns = 0, span.blocks = 0;
    Breakdown own;
    own.AddSpan(timeline, timeline.ranks[index].rank, span, label);
    const int phase = static_cast<int>(label.phase);
    if (span.communicates()) {
      PhaseTotal& total = profile.phases[phase];
      total = {total.count + 1, total.total_ns + span.duration_ns, total.wait_ns + label.wait_ns,
               total.exposed_ns + span.exposed_ns};
    }
    if (label.step >= 0) {
      StepProfile& step = profile.steps[label.step];
      step.time.Add(own);
      if (!span.communicates()) step.blocks += span.blocks, step.kernels += span.kernels;
      if (timeline.steps[label.step].warm_up) continue;
    } else {
      profile.time.Add(own);
    }
    profile.parts[IsPipelinePhase(label.phase) ? kPipelinePart : static_cast<int>(label.during)].Add(own, weight);
    profile.launch_delay_ns += span.launch_delay_ns;
    kernels += span.launch_ns != 0 ? span.kernels : 0;
    if (!span.communicates()) continue;
    profile.phase_ns[phase] += weight * span.duration_ns;
    profile.phase_exposed_ns[phase] += weight * span.exposed_ns;
    SampleLink(timeline, index, rank, i, profile);
    if (!sampled && CouldOverlap(rank, i)) {
      profile.overlappable_ns += weight * span.duration_ns;
      profile.overlappable_hidden_ns += weight * span.hidden_ns;
    }
  }
  profile.launch_delay_ns = Share(profile.launch_delay_ns, kernels);

  const pb::DigestHead& head = timeline.ranks[index].head();
  if (timeline.steps.empty()) profile.duration_ns = head.last_end_ns() - head.first_start_ns();
  for (const RankStep& own : rank.steps) {
    StepProfile& step = profile.steps[own.step];
    if (sampled) CountGapsAsWaits(timeline, step, timeline.steps[own.step].duration_ns);
    if (timeline.steps[own.step].warm_up) continue;
    profile.time.Add(step.time, weight);
    profile.duration_ns += weight * step.duration_ns;
  }
  if (sampled) profile.parts[kPipelinePart].bubble = profile.time.bubble;
  AddPasses(timeline, rank, weight, profile);
  AddRanges(rank, profile);
  return profile;
}

}  // namespace ndtrace
