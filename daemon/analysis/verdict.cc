#include "daemon/analysis/verdict.h"

#include <algorithm>

#include "base/statistics.h"
#include "daemon/analysis/report.h"

namespace ndtrace {
namespace {

Verdict::Cost LargestCost(const Breakdown& time, double whole_ns) {
  const std::array by_kind = {time.compute, time.exposed(), time.bubble, time.idle_host, time.idle_stream, time.copy};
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

// One long step, such as one with a checkpoint in it, says nothing of what the job is bound by.
Verdict::Cost LargestCostOfOrdinarySteps(const Report& report) {
  Breakdown time;
  for (const int step : report.steady.steps) time.Add(report.steps[step].time, !report.steps[step].outlier);
  return LargestCost(time, time.total());
}

std::vector<int> UnexplainedLongSteps(const Timeline& timeline, const Report& report) {
  std::vector<int> steps;
  double lost_ns = 0;
  bool any_long = false;
  for (const int step : report.steady.steps) {
    const StepReport& own = report.steps[step];
    const auto explains = [&](const Finding& finding) {
      return std::ranges::binary_search(finding.steps, step) ||
             (finding.kind == "data_imbalance" && finding.steps.empty());
    };
    if (!own.outlier || std::ranges::any_of(report.findings, explains)) continue;
    steps.push_back(step);
    lost_ns += timeline.steps[step].duration_ns - own.median_ns;
    any_long |= timeline.steps[step].duration_ns >= kThresholds.long_outlier_ratio * own.median_ns;
  }
  if (!any_long && lost_ns < kThresholds.outliers_share * report.steady.total_ns()) return {};
  std::ranges::sort(steps, std::greater(), [&](int step) { return timeline.steps[step].duration_ns; });
  return steps;
}

// Such an optimizer gets the gradients and returns the parameters, and the GPU idles in between.
double CpuOptimizerNs(const Report& report) {
  const Breakdown& optimizer = report.parts[static_cast<int>(Phase::kOptimizer)];
  const bool offloads =
      std::min(report.time.to_host_bytes, optimizer.to_device_bytes) >= kThresholds.min_offloaded_bytes;
  return offloads && optimizer.idle_host > optimizer.compute ? optimizer.idle_host : 0;
}

Verdict::Outcome OutcomeOf(const Timeline& timeline, const Report& report) {
  if (report.duration_ns == 0) return Verdict::kNoGpuWork;
  if (!report.findings.empty()) return Verdict::kFault;
  if (timeline.mesh.world_size == 1) return Verdict::kSingleRankJob;
  if (timeline.ranks.size() == 1) return Verdict::kOneRankCaptured;
  if (report.step_kinds.empty() || report.step_kinds.front().steps.size() < kThresholds.min_steps)
    return Verdict::kTooFewSteps;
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
  const auto share_if_large = [&](double ns) {
    const double share = Share(ns, report.duration_ns);
    return share >= kThresholds.min_explained_share ? share : 0;
  };
  Verdict verdict{.outcome = OutcomeOf(timeline, report),
                  .long_steps = UnexplainedLongSteps(timeline, report),
                  .largest_cost = LargestCost(report.time, report.duration_ns),
                  .most_exposed_phase = MostExposedPhase(report),
                  .wait_share = Share(report.time.all_wait(), report.time.exposed()),
                  .reductions_share = share_if_large(report.reductions.total_ns()),
                  .cpu_optimizer_share = share_if_large(CpuOptimizerNs(report)),
                  .copies_share = share_if_large(report.time.copy),
                  .backward_over_forward = ratio};
  if (verdict.outcome == Verdict::kNoStraggler && !verdict.long_steps.empty()) verdict.outcome = Verdict::kLongSteps;
  const Verdict::Cost ordinary = LargestCostOfOrdinarySteps(report);
  verdict.outliers_aside =
      ordinary.kind != verdict.largest_cost.kind && std::ranges::any_of(report.steps, &StepReport::outlier);
  if (verdict.outliers_aside) verdict.largest_cost = ordinary;
  if (ratio >= kThresholds.long_backward_ratio) verdict.long_backward = LargestCost(backward, backward.total());
  return verdict;
}

}  // namespace ndtrace
