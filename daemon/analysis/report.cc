#include "daemon/analysis/report.h"

#include <algorithm>
#include <cmath>
#include <future>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "base/parallel.h"
#include "base/statistics.h"
#include "base/status.h"
#include "base/text.h"
#include "daemon/analysis/verdict.h"

namespace ndtrace {
namespace {

// An outlier is this much longer than the median step, and this many median deviations.
constexpr double kOutlierRatio = 1.15;
constexpr double kOutlierDeviations = 5;

void SumUpRanks(const Timeline& timeline, Report& report) {
  const auto counts = [](const RankProfile& rank) { return rank.duration_ns > 0; };
  const double weight = Share(1, std::ranges::count_if(report.ranks, counts));
  const auto stage_of = [&](size_t index) -> StageReport& {
    return report.stages[std::max(timeline.ranks[index].stage, 0)];
  };
  report.stages.resize(timeline.mesh.size(kPp));
  for (size_t index = 0; index < report.ranks.size(); ++index) stage_of(index).ranks += counts(report.ranks[index]);
  double hidden_ns = 0, communication_ns = 0;
  for (size_t index = 0; index < report.ranks.size(); ++index) {
    RankProfile& rank = report.ranks[index];
    for (const auto& [name, own] : std::exchange(rank.ranges, {})) {
      RangeTotal& total = report.ranges[name];
      total = {total.count + own.count, total.host_ns + own.host_ns, total.gpu_span_ns + own.gpu_span_ns,
               total.gpu_busy_ns + own.gpu_busy_ns};
    }
    hidden_ns += timeline.ranks[index].head().hidden_ns();
    communication_ns += timeline.ranks[index].head().communication_ns();
    if (!counts(rank)) continue;
    report.duration_ns += weight * rank.duration_ns;
    report.launch_delay_ns += weight * rank.launch_delay_ns;
    report.time.Add(rank.time, weight);
    for (size_t part = 0; part < rank.parts.size(); ++part) report.parts[part].Add(rank.parts[part], weight);
    for (int phase = 0; phase < kPhaseCount; ++phase) {
      report.phase_ns[phase] += weight * rank.phase_ns[phase];
      report.phase_exposed_ns[phase] += weight * rank.phase_exposed_ns[phase];
    }
    StageReport& stage = stage_of(index);
    stage.time.Add(rank.time, 1.0 / stage.ranks);
    stage.microbatches.resize(std::max(stage.microbatches.size(), rank.microbatches.size()));
    for (size_t i = 0; i < 2 * rank.microbatches.size(); ++i) {
      const PassProfile& own = rank.microbatches[i / 2][i % 2];
      PassProfile& mean = stage.microbatches[i / 2][i % 2];
      const double before = std::exchange(mean.count, mean.count + own.count);
      for (const auto field : {&PassProfile::gpu_ns, &PassProfile::host_gap_ns, &PassProfile::span_ns}) {
        mean.*field = Share(mean.*field * before + own.*field, mean.count);
      }
    }
  }
  report.overlap_ratio = Share(hidden_ns, communication_ns);
  const int filling = timeline.mesh.size(kPp) - 1;
  if (timeline.microbatches > 0)
    report.theoretical_bubble = Share(filling, timeline.microbatches * timeline.chunks + filling);
}

void SumUpKernels(const Timeline& timeline, Report& report) {
  absl::flat_hash_map<std::string, KernelReport> by_name;
  for (size_t index = 0; index < timeline.ranks.size(); ++index) {
    const Rank& rank = timeline.ranks[index];
    const Breakdown& time = report.ranks[index].time;
    const double compute_share = Share(time.compute, rank.head().compute_ns());
    const double communication_share =
        Share(time.exposed() + time.bubble + Sum(time.hidden), rank.head().communication_ns());
    for (const pb::KernelTotal& total : rank.head().kernel_totals()) {
      KernelReport& kernel = by_name[rank.name(total.name())];
      kernel.count += total.count();
      kernel.total_ns += total.total_ns();
      kernel.step_ns += total.total_ns() *
                        (total.communication() && !IsSampled(timeline) ? communication_share : compute_share) /
                        static_cast<double>(timeline.ranks.size());
    }
  }
  for (auto& [name, kernel] : by_name) {
    kernel.name = name;
    report.kernels.push_back(std::move(kernel));
  }
  std::ranges::sort(report.kernels, [](const KernelReport& a, const KernelReport& b) {
    return std::tie(b.total_ns, a.name) < std::tie(a.total_ns, b.name);
  });
}

void ExplainOutlier(const Report& report, int step, StepReport& outlier) {
  double most_ns = 0;
  for (int index = 0; index < report.ranks.size(); ++index) {
    if (!report.ranks[index].steps[step].present) continue;
    const Breakdown &now = report.ranks[index].steps[step].time, &usual = report.ranks[index].time;
    const std::pair<std::string_view, double> growths[] = {{"compute", now.compute - usual.compute},
                                                           {"host", now.idle_host - usual.idle_host},
                                                           {"transfer", Sum(now.transfer) - Sum(usual.transfer)}};
    for (const auto& [cause, ns] : growths) {
      if (ns > most_ns) most_ns = ns, outlier.cause = cause, outlier.rank = index;
    }
  }
}

void SumUpSteps(const Timeline& timeline, std::span<const int> steady, Report& report) {
  std::vector<int64_t> durations_ns, deviations_ns;
  for (const int step : steady) durations_ns.push_back(timeline.steps[step].duration_ns);
  report.median_step_ns = Median(durations_ns);
  for (const int64_t ns : durations_ns) deviations_ns.push_back(std::abs(ns - report.median_step_ns));
  const double limit_ns = std::max(kOutlierRatio * report.median_step_ns,
                                   report.median_step_ns + kOutlierDeviations * Median(deviations_ns));
  for (int step = 0; step < timeline.steps.size(); ++step) {
    StepReport& own = report.steps.emplace_back();
    const auto present = [&](const RankProfile& rank) { return rank.steps[step].present; };
    const double weight = Share(1, std::ranges::count_if(report.ranks, present));
    for (const RankProfile& rank : report.ranks) own.time.Add(rank.steps[step].time, weight);
    own.outlier = !timeline.steps[step].warm_up && timeline.steps[step].duration_ns > limit_ns;
    if (own.outlier) ExplainOutlier(report, step, own);
  }
}

void Investigate(const Timeline& timeline, const Replay& replay, ReplayWindow window, Report& report) {
  std::future<WhatIf> estimate =
      std::async(std::launch::async, [&] { return EstimateWhatIf(timeline, replay, window); });
  Inquiry inquiry{timeline, report.ranks, SteadySteps(timeline), report.duration_ns};
  if (inquiry.steps.size() >= kFewestStepsToBlame) {
    FindStragglers(inquiry);
    FindSlowLinks(report.links, inquiry);
  }
  FindLostOverlap(inquiry);
  std::vector<std::optional<double>> fixed_ns;
  for (Finding& finding : inquiry.findings) {
    fixed_ns.emplace_back();
    if (finding.fixed) fixed_ns.back() = MeanStepNs(timeline, replay.Run(std::exchange(finding.fixed, nullptr)));
  }
  const WhatIf& what_if = report.what_if = estimate.get();
  for (size_t number = 0; number < fixed_ns.size(); ++number) {
    Finding& finding = inquiry.findings[number];
    const std::optional<double> step_ns = fixed_ns[number];
    if (!step_ns || what_if.steps == 0) continue;
    finding.saving = std::max(1 - *step_ns / what_if.replayed_ns, 0.0);
    double critical = 0;
    for (size_t index = 0; index < timeline.ranks.size(); ++index) {
      if (std::ranges::binary_search(finding.ranks, timeline.ranks[index].rank))
        critical += what_if.critical_shares[index];
    }
    if (finding.kind == "slow_link" || timeline.matched_operations == 0) continue;
    finding.evidence.push_back(
        absl::StrCat("followed from rank to rank, the waits lead here for ", FormatShare(critical), " of the step"));
  }
  std::stable_sort(inquiry.findings.begin(), inquiry.findings.end(),
                   [](const Finding& a, const Finding& b) { return a.saving > b.saving; });
  report.findings = std::move(inquiry.findings);
  report.caveats = std::move(inquiry.caveats);
}

}  // namespace

absl::StatusOr<Report> Analyse(const Timeline& timeline) {
  Report report;
  report.ranks.resize(timeline.ranks.size());
  const ReplayWindow window = ChooseWindow(timeline);
  std::vector<RankTasks> tasks(timeline.ranks.size());
  NDT_RETURN_IF_ERROR(ParallelFor(timeline.ranks.size(), [&](size_t index) -> absl::Status {
    RankProfiler profiler(timeline, index);
    TaskMaker task_maker(timeline, window.first, window.count);
    NDT_RETURN_IF_ERROR(timeline.ForEachStretch(index, [&](const RankTimeline& stretch) {
      profiler.Add(stretch);
      task_maker.Add(stretch);
    }));
    report.ranks[index] = std::move(profiler).Finish();
    tasks[index] = std::move(task_maker).Finish();
    return absl::OkStatus();
  }));
  SumUpRanks(timeline, report);
  SumUpKernels(timeline, report);
  SumUpSteps(timeline, SteadySteps(timeline), report);
  report.links = MeasureLinks(report.ranks);

  const Replay replay(std::move(tasks), window.count);
  Investigate(timeline, replay, window, report);
  WriteVerdict(timeline, report);
  return report;
}

}  // namespace ndtrace
