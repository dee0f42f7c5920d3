#include "daemon/analysis/report.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <future>
#include <numeric>

#include "absl/container/flat_hash_map.h"
#include "base/parallel.h"
#include "base/statistics.h"
#include "base/status.h"

namespace ndtrace {
namespace {

void SumUpRanks(const Timeline& timeline, Report& report) {
  const auto counts = [](const RankProfile& rank) { return rank.duration_ns > 0; };
  const double weight = Share(1, std::ranges::count_if(report.ranks, counts));
  const auto stage_of = [&](size_t index) -> StageReport& {
    return report.stages[std::max(timeline.stages[index], 0)];
  };
  report.stages.resize(timeline.mesh.size(kPp));
  for (size_t index = 0; index < report.ranks.size(); ++index) stage_of(index).ranks += counts(report.ranks[index]);
  double hidden_ns = 0, communication_ns = 0;
  for (size_t index = 0; index < report.ranks.size(); ++index) {
    const RankProfile& rank = report.ranks[index];
    report.lost_records += timeline.ranks[index].lost_records();
    if (!timeline.ranks[index].complete) report.incomplete_ranks.push_back(GlobalRank{timeline.ranks[index].rank});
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
  report.bubble_share = Share(report.time.bubble, report.duration_ns);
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
        Share(time.exposed() + time.bubble + time.all_hidden(), rank.head().communication_ns());
    for (const pb::KernelTotal& total : rank.head().kernel_totals()) {
      KernelReport& kernel = by_name[rank.name(total.name())];
      kernel.count += total.count();
      kernel.total_ns += total.total_ns();
      kernel.step_ns +=
          total.total_ns() *
          (total.communication() && timeline.capabilities.every_kernel ? communication_share : compute_share) /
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

void SumUpRanges(Report& report) {
  for (RankProfile& rank : report.ranks) {
    for (const auto& [name, own] : std::exchange(rank.ranges, {})) {
      RangeTotal& total = report.ranges[name];
      total = {total.count + own.count, total.host_ns + own.host_ns, total.gpu_span_ns + own.gpu_span_ns,
               total.gpu_busy_ns + own.gpu_busy_ns};
    }
  }
  for (const auto& [name, all] : report.ranges) {
    report.longest_ranges.push_back({name, all.count, Share(all.host_ns, all.count), Share(all.gpu_span_ns, all.count),
                                     Share(all.gpu_busy_ns, all.count)});
  }
  std::ranges::sort(report.longest_ranges, std::greater(),
                    [&](const MeanRange& range) { return report.ranges.at(range.name).gpu_span_ns; });
}

std::vector<LinkClass> ClassifyLinks(std::span<const Link> links, bool upper_median, auto class_of) {
  std::map<decltype(class_of(links.front())), LinkClass> by_key;
  for (size_t link = 0; link < links.size(); ++link) by_key[class_of(links[link])].links.push_back(link);
  std::vector<LinkClass> classes;
  for (auto& [key, each] : by_key) {
    each.first = each.links.front();
    std::ranges::sort(each.links, {}, [&](size_t link) { return std::llround(links[link].bus_bandwidth()); });
    each.median = each.links[(each.links.size() - !upper_median) / 2];
    for (const size_t link : each.links) {
      each.best_bus_bandwidth = std::max(each.best_bus_bandwidth, links[link].best_bus_bandwidth());
    }
    classes.push_back(std::move(each));
  }
  return classes;
}

void SumUpLinks(const Timeline& timeline, Report& report) {
  report.links = MeasureLinks(report.ranks);
  report.link_classes = ClassifyLinks(report.links, /*upper_median=*/false, [&](const Link& link) {
    return std::tuple(timeline.group_roles[link.key.group].axis, link.key.function, link.key.log2_bytes);
  });
  report.page_link_classes = ClassifyLinks(report.links, /*upper_median=*/true, [&](const Link& link) {
    return std::tuple(AxisName(timeline.group_roles[link.key.group].axis), kFunctions[link.key.function],
                      std::bit_width<uint64_t>(std::llround(link.bytes)));
  });
}

void ExplainOutlier(const Timeline& timeline, const Report& report, int step, StepReport& outlier) {
  double most_ns = 0;
  for (int index = 0; index < report.ranks.size(); ++index) {
    if (!report.ranks[index].steps[step].present) continue;
    const Breakdown &now = report.ranks[index].steps[step].time, &mean = report.ranks[index].time;
    const std::pair<std::string_view, double> growths[] = {{"compute", now.compute - mean.compute},
                                                           {"host", now.idle_host - mean.idle_host},
                                                           {"transfer", now.all_transfer() - mean.all_transfer()}};
    for (const auto& [cause, ns] : growths) {
      if (ns > most_ns) most_ns = ns, outlier.cause = cause, outlier.rank = GlobalRank{timeline.ranks[index].rank};
    }
  }
}

void SumUpSteps(const Timeline& timeline, Report& report) {
  report.steady_steps = SteadySteps(timeline);
  report.warm_up_steps = timeline.steps.size() - report.steady_steps.size();
  std::vector<int64_t> durations_ns, deviations_ns;
  for (const int step : report.steady_steps) durations_ns.push_back(timeline.steps[step].duration_ns);
  report.median_step_ns = Median(durations_ns);
  for (const int64_t ns : durations_ns) deviations_ns.push_back(std::abs(ns - report.median_step_ns));
  report.step_deviation_ns = Median(deviations_ns);
  const double limit_ns =
      std::max(kThresholds.outlier_step_ratio * report.median_step_ns,
               report.median_step_ns + kThresholds.outlier_step_deviations * report.step_deviation_ns);
  for (int step = 0; step < timeline.steps.size(); ++step) {
    StepReport& own = report.steps.emplace_back();
    const auto present = [&](const RankProfile& rank) { return rank.steps[step].present; };
    const double weight = Share(1, std::ranges::count_if(report.ranks, present));
    for (const RankProfile& rank : report.ranks) own.time.Add(rank.steps[step].time, weight);
    own.outlier = !timeline.steps[step].warm_up && timeline.steps[step].duration_ns > limit_ns;
    if (own.outlier) ExplainOutlier(timeline, report, step, own);
  }
}

// Runs the detectors, and replays the steps for the what-if and for each finding's saving.
void AddFindings(const Timeline& timeline, std::span<const Detector> detectors, const Replay& replay,
                 ReplayWindow window, Report& report) {
  const std::shared_future<WhatIf> estimate =
      std::async(std::launch::async, [&] { return EstimateWhatIf(timeline, replay, window); });
  for (const Detector detect : detectors) {
    Detections found = detect({timeline, report.ranks, report.links, report.steady_steps, report.duration_ns});
    std::ranges::move(found.findings, std::back_inserter(report.findings));
    std::ranges::move(found.warnings, std::back_inserter(report.warnings));
  }
  for (Finding& finding : report.findings) {
    if (!finding.without_fault) continue;
    const std::vector<double> steps_ns = replay.Run([&](uint32_t index, const Task& task) {
      const TimeFactors factors = finding.without_fault({index, window.first + task.step, task.phase, task.group});
      return task.Scaled(factors.gpu, factors.host);
    });
    const WhatIf& what_if = estimate.get();
    if (what_if.steps == 0) continue;
    finding.saving = std::max(1 - MeanStepNs(timeline, steps_ns) / what_if.replayed_ns, 0.0);
    if (finding.in_transfers || timeline.matched_operations == 0) continue;
    finding.critical_path_share = 0;
    for (size_t index = 0; index < timeline.ranks.size(); ++index) {
      if (finding.ranks.contains(timeline.ranks[index])) *finding.critical_path_share += what_if.critical_shares[index];
    }
  }
  report.what_if = estimate.get();
  std::stable_sort(report.findings.begin(), report.findings.end(),
                   [](const Finding& a, const Finding& b) { return a.saving > b.saving; });
}

std::vector<size_t> RanksBySuspicion(const Timeline& timeline, std::span<const Finding> findings) {
  std::vector<size_t> order(timeline.ranks.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, std::greater(), [&](size_t index) {
    const auto names = [&](const Finding& finding) { return finding.ranks.contains(timeline.ranks[index]); };
    return std::pair(std::ranges::any_of(findings, names), timeline.ranks[index].head().compute_ns());
  });
  return order;
}

}  // namespace

absl::StatusOr<Report> Analyse(const Timeline& timeline, std::span<const Detector> detectors) {
  Report report;
  report.ranks.resize(timeline.ranks.size());
  const ReplayWindow window = ChooseWindow(timeline);
  std::vector<RankTasks> tasks(timeline.ranks.size());
  NDT_RETURN_IF_ERROR(ParallelFor(timeline.ranks.size(), [&](size_t index) -> absl::Status {
    RankProfiler profiler(timeline, index);
    TaskBuilder task_builder(timeline, window.first, window.count);
    NDT_RETURN_IF_ERROR(timeline.ForEachStretch(index, [&](const RankTimeline& piece) {
      profiler.Add(piece);
      task_builder.Add(piece);
    }));
    report.ranks[index] = std::move(profiler).Finish();
    tasks[index] = std::move(task_builder).Finish();
    return absl::OkStatus();
  }));
  SumUpRanks(timeline, report);
  SumUpKernels(timeline, report);
  SumUpRanges(report);
  SumUpSteps(timeline, report);
  SumUpLinks(timeline, report);
  AddFindings(timeline, detectors, Replay(std::move(tasks), window.count), window, report);
  report.ranks_by_suspicion = RanksBySuspicion(timeline, report.findings);
  report.verdict = ReachVerdict(timeline, report);
  return report;
}

}  // namespace ndtrace
