#include "daemon/analysis/verdict.h"

#include <algorithm>

#include "base/statistics.h"
#include "daemon/analysis/report.h"

namespace ndtrace {
namespace {

Verdict::Cost LargestCost(const Breakdown& time, double whole_ns) {
  const std::array by_kind = {time.compute, time.exposed(), time.bubble, time.idle_host};
  const auto largest = std::ranges::max_element(by_kind);
  return {static_cast<Verdict::Cost::Kind>(largest - by_kind.begin()), std::min(Share(*largest, whole_ns), 1.0)};
}

Phase MostExposedPhase(const Report& report) {
  // A pipeline phase's exposed time is mostly the bubble, so it counts only if its transfers dominate.
  const bool pipeline_counts = 2 * report.time.transfer[kPp] >= report.time.exposed();
  int largest = static_cast<int>(Phase::kUnattributed);
  for (int phase = 0; phase < kPhaseCount; ++phase) {
    if (IsPipelinePhase(static_cast<Phase>(phase)) && !pipeline_counts) continue;
    if (report.phase_exposed_ns[phase] > report.phase_exposed_ns[largest]) largest = phase;
  }
  return static_cast<Phase>(largest);
}

Verdict::Outcome OutcomeOf(const Timeline& timeline, const Report& report) {
  if (report.duration_ns == 0) return Verdict::kNoGpuWork;
  if (!report.findings.empty()) return Verdict::kFault;
  if (timeline.mesh.world_size == 1) return Verdict::kSingleRankJob;
  if (timeline.ranks.size() == 1) return Verdict::kOneRankCaptured;
  if (report.steady_steps.size() < kThresholds.min_steps) return Verdict::kTooFewSteps;
  if (!timeline.miscounted_kernels.empty()) return Verdict::kWaitsCountAsCompute;
  const auto lost = [&](const Rank& rank) {
    const bool cut_off = !rank.complete && timeline.capture.parts[rank.part].manifest.end_ns() != 0;
    return cut_off || !rank.comparable();
  };
  const bool incomplete = !timeline.missing_ranks.empty() || std::ranges::any_of(timeline.ranks, lost);
  return incomplete ? Verdict::kIncompleteRanks : Verdict::kNoStraggler;
}

}  // namespace

Verdict ReachVerdict(const Timeline& timeline, const Report& report) {
  const Breakdown& backward = report.parts[static_cast<int>(Phase::kBackward)];
  const double ratio = Share(backward.total(), report.parts[static_cast<int>(Phase::kForward)].total());
  Verdict verdict{.outcome = OutcomeOf(timeline, report),
                  .largest_cost = LargestCost(report.time, report.duration_ns),
                  .most_exposed_phase = MostExposedPhase(report),
                  .wait_share = Share(report.time.all_wait(), report.time.exposed()),
                  .backward_over_forward = ratio};
  if (ratio >= kThresholds.long_backward_ratio) verdict.long_backward = LargestCost(backward, backward.total());
  return verdict;
}

}  // namespace ndtrace
