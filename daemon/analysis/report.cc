#include "daemon/analysis/report.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "absl/container/flat_hash_map.h"
#include "base/parallel.h"
#include "base/statistics.h"
#include "base/status.h"
#include "daemon/analysis/causes/causes.h"
#include "daemon/analysis/what_if/replicas.h"
#include "daemon/analysis/what_if/task_builder.h"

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
    report.reductions.Add(rank.reductions, weight);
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
  report.theoretical_bubble = timeline.TheoreticalBubble().value_or(0);
  const auto counts_copies = [](const Rank& rank) { return rank.head().method() >= kFirstMethodWithCopies; };
  report.copies_known = timeline.capabilities.every_kernel && std::ranges::all_of(timeline.ranks, counts_copies);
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

// Sets what grew most in the step on any one rank. `usual` has each rank's mean over the ordinary steps.
void ExplainOutlier(const Timeline& timeline, std::span<const Breakdown> usual, int step, Report& report) {
  StepReport& outlier = report.steps[step];
  double most_ns = 0;
  for (int index = 0; index < report.ranks.size(); ++index) {
    if (!report.ranks[index].steps[step].present) continue;
    const Breakdown &now = report.ranks[index].steps[step].time, &mean = usual[index];
    const std::pair<std::string_view, double> growths[] = {{"compute", now.compute - mean.compute},
                                                           {"host", now.idle_host - mean.idle_host},
                                                           {"transfer", now.all_transfer() - mean.all_transfer()},
                                                           {"copy", now.copy - mean.copy}};
    for (const auto& [cause, ns] : growths) {
      if (ns > most_ns) most_ns = ns, outlier.cause = cause, outlier.rank = GlobalRank{timeline.ranks[index].rank};
    }
  }
}

void MarkOutliers(const Timeline& timeline, const StepTimes& times, Report& report) {
  const double limit_ns = std::max(kThresholds.outlier_step_ratio * times.median_ns,
                                   times.median_ns + kThresholds.outlier_step_deviations * times.deviation_ns);
  std::vector<int> ordinary;
  for (const int step : times.steps) {
    report.steps[step].median_ns = times.median_ns;
    // A prefill takes as long as its prompts are.
    report.steps[step].outlier = times.kind != StepKind::kPrefill && timeline.steps[step].duration_ns > limit_ns;
    if (!report.steps[step].outlier) ordinary.push_back(step);
  }
  if (ordinary.size() == times.steps.size()) return;
  std::vector<Breakdown> usual(report.ranks.size());
  for (size_t index = 0; index < usual.size(); ++index) {
    for (const int step : ordinary) usual[index].Add(report.ranks[index].steps[step].time, Share(1, ordinary.size()));
  }
  for (const int step : times.steps) {
    if (report.steps[step].outlier) ExplainOutlier(timeline, usual, step, report);
  }
}

StepTimes TimesOf(const Timeline& timeline, std::vector<int> steps) {
  if (steps.empty()) return {};
  std::vector<int64_t> durations_ns, deviations_ns;
  for (const int step : steps) durations_ns.push_back(timeline.steps[step].duration_ns);
  std::ranges::sort(durations_ns);
  const int64_t median_ns = Median(durations_ns);
  for (const int64_t ns : durations_ns) deviations_ns.push_back(std::abs(ns - median_ns));
  return {
      .kind = timeline.steps[steps.front()].kind,
      .steps = std::move(steps),
      .median_ns = median_ns,
      .mean_ns = std::reduce(durations_ns.begin(), durations_ns.end(), 0.0) / static_cast<double>(durations_ns.size()),
      .p99_ns = durations_ns[durations_ns.size() - 1 - durations_ns.size() / 100],
      .deviation_ns = static_cast<double>(Median(deviations_ns))};
}

void SumUpSteps(const Timeline& timeline, Report& report) {
  report.steady = TimesOf(timeline, SteadySteps(timeline));
  report.warm_up_steps = std::ranges::count(timeline.steps, true, &JobStep::warm_up);
  report.steps_overlapping_interludes = std::ranges::count_if(
      timeline.steps, [](const JobStep& step) { return step.overlaps_interlude && !step.warm_up; });
  for (int step = 0; step < timeline.steps.size(); ++step) {
    StepReport& own = report.steps.emplace_back();
    const auto present = [&](const RankProfile& rank) { return rank.steps[step].present; };
    const double weight = Share(1, std::ranges::count_if(report.ranks, present));
    for (const RankProfile& rank : report.ranks) own.time.Add(rank.steps[step].time, weight);
  }
  std::map<StepKind, std::vector<int>> by_kind;
  for (const int step : report.steady.steps) by_kind[timeline.steps[step].kind].push_back(step);
  for (auto& [kind, steps] : by_kind) report.step_kinds.push_back(TimesOf(timeline, std::move(steps)));
  std::ranges::sort(report.step_kinds, std::greater(), &StepTimes::total_ns);
  for (const StepTimes& times : report.step_kinds) MarkOutliers(timeline, times, report);
}

void SumUpInterludes(const Timeline& timeline, Report& report) {
  double whole_ns = 0;
  for (const JobStep& step : timeline.steps) whole_ns += step.warm_up ? 0 : step.duration_ns;
  std::map<InterludeKind, InterludeTotal> by_kind;
  for (const Interlude& interlude : timeline.interludes) {
    InterludeTotal& total = by_kind.try_emplace(interlude.kind, InterludeTotal{interlude.kind}).first->second;
    ++total.count;
    total.total_ns += interlude.end_ns - interlude.start_ns;
    whole_ns += interlude.end_ns - interlude.start_ns;
  }
  for (auto& [kind, total] : by_kind) {
    total.share = Share(total.total_ns, whole_ns);
    report.interludes.push_back(total);
  }
}

void AddWarnings(std::vector<Warning> more, std::vector<Warning>& warnings) {
  for (Warning& warning : more) {
    if (std::ranges::count(warnings, warning.kind, &Warning::kind) == 0) warnings.push_back(std::move(warning));
  }
}

// A fault that was already found in other steps stays one finding.
void AddFinding(Finding finding, std::vector<Finding>& findings) {
  const auto same = std::ranges::find_if(
      findings, [&](const Finding& other) { return other.kind == finding.kind && other.ranks == finding.ranks; });
  if (same == findings.end()) return findings.push_back(std::move(finding));
  same->least_saving = std::min(same->least_saving, finding.least_saving);
  std::vector<int> steps;
  std::ranges::set_union(same->steps, finding.steps, std::back_inserter(steps));
  if (steps.size() < same->steps.size() + finding.steps.size() || steps.empty() || !finding.without_fault) return;
  same->without_fault = [first = same->without_fault, other = std::move(finding)](const GpuTask& task) {
    return std::ranges::binary_search(other.steps, task.step) ? other.without_fault(task) : first(task);
  };
  same->steps = std::move(steps);
}

// Only like steps are compared, so the detectors run once for each kind of step that matters.
void RunDetectors(const Timeline& timeline, std::span<const Detector> detectors, Report& report) {
  const auto run = [&](const StepTimes& times) {
    std::vector<Detections> by_detector(detectors.size());
    ParallelFor(detectors.size(), [&](size_t i) {
      by_detector[i] = detectors[i](
          {timeline, report.ranks, report.links, times.steps, times.mean_ns, static_cast<double>(times.median_ns)});
      return absl::OkStatus();
    }).IgnoreError();
    for (Detections& found : by_detector) {
      for (Finding& finding : found.findings) AddFinding(std::move(finding), report.findings);
      AddWarnings(std::move(found.warnings), report.warnings);
      AddWarnings(std::move(found.not_checked), report.not_checked);
    }
  };
  std::vector<int> without_kernel;
  for (size_t index = 0; index < timeline.ranks.size(); ++index) {
    if (timeline.ranks[index].head().operations_without_kernel() > 0) without_kernel.push_back(index);
  }
  if (!without_kernel.empty()) report.not_checked.push_back({"operations_without_kernel", {timeline, without_kernel}});
  if (std::ranges::any_of(timeline.ranks, [](const Rank& rank) { return rank.process().omits_memsets(); }))
    report.not_checked.push_back({"no_memsets"});
  if (report.step_kinds.empty()) run({});
  for (const StepTimes& times : report.step_kinds) {
    if (times.total_ns() >= kThresholds.min_explained_share * report.steady.total_ns()) run(times);
  }
  for (Finding& finding : report.findings) {
    // The first step of a recording lacks whatever delayed its first kernel.
    const size_t absent = report.steady.steps.size() - finding.steps.size();
    const bool but_first =
        absent == 1 && !finding.steps.empty() && report.steady.steps.front() == 0 && finding.steps.front() != 0;
    if (absent == 0 || but_first) finding.steps.clear();
  }
}

void ExplainFindings(const Timeline& timeline, Report& report) {
  Detections found{std::move(report.findings), std::move(report.warnings), std::move(report.not_checked)};
  AddCauses({timeline, report.ranks, report.steady.steps}, found);
  report.findings = std::move(found.findings);
  report.warnings = std::move(found.warnings);
  report.not_checked = std::move(found.not_checked);
}

// Varying batches are the job's own nature, and must not push a rank's fault out of the verdict.
void SortFindings(std::vector<Finding>& findings) {
  std::stable_sort(findings.begin(), findings.end(),
                   [](const Finding& a, const Finding& b) { return a.saving > b.saving; });
  const auto varying = std::ranges::find_if(findings, [](const Finding& finding) {
    return finding.kind == "data_imbalance" && finding.ranks.global.empty();
  });
  const auto blames = std::find_if(varying, findings.end(), [](const Finding& finding) {
    return finding.kind.starts_with("slow_") && !finding.ranks.global.empty();
  });
  if (blames != findings.end()) std::rotate(varying, blames, blames + 1);
}

absl::Status BuildTasksOfSomeReplicas(const Timeline& timeline, const Report& report, const ReplayWindow& window,
                                      std::vector<RankTasks>& tasks) {
  if (window.count == 0) return absl::OkStatus();
  std::vector<std::span<const int>> suspects;
  for (const Finding& finding : report.findings) suspects.emplace_back(finding.ranks.indices);
  // The first of a host's ranks to be read matches operations for the others, so they go to one thread.
  std::vector<std::vector<int>> groups;
  for (const int index : ChooseReplayedRanks(timeline, report.ranks, window, suspects)) {
    const Rank& rank = timeline.ranks[index];
    if (groups.empty() || rank.digest.summary == nullptr || rank.part != timeline.ranks[groups.back().back()].part)
      groups.emplace_back();
    groups.back().push_back(index);
  }
  NDT_RETURN_IF_ERROR(ParallelFor(groups.size(), [&](size_t group) -> absl::Status {
    for (const int index : groups[group]) {
      TaskBuilder builder(timeline, window.first, window.count);
      NDT_RETURN_IF_ERROR(timeline.ForEachStretch(
          index, [&](const RankTimeline& piece) { builder.Add(piece); }, window.first));
      tasks[index] = std::move(builder).Finish(/*with_periods=*/timeline.capabilities.continuous_time);
    }
    return absl::OkStatus();
  }));
  KeepWaitsForOtherReplicas(tasks);
  return absl::OkStatus();
}

// Replays the steps, for the what-if and for each finding's saving.
void AddWhatIf(const Timeline& timeline, const Replay& replay, const ReplayWindow& window, Report& report) {
  std::vector<KnownFault> faults;
  std::vector<Finding*> replayed;
  for (Finding& finding : report.findings) {
    if (!finding.without_fault) continue;
    faults.push_back({finding.ranks.indices, finding.without_fault});
    replayed.push_back(&finding);
  }
  report.what_if = EstimateWhatIf(timeline, replay, window, faults);
  for (size_t fault = 0; fault < replayed.size(); ++fault) {
    replayed[fault]->saving_known = !report.what_if.doubt;
    if (report.what_if.steps > 0) replayed[fault]->saving = report.what_if.savings[fault];
  }
}

// Beside another finding, a saving may be small only because that fault hides this one.
void TurnSmallFindingIntoWarning(const ReplayWindow& window, Report& report) {
  if (report.findings.size() != 1) return;
  Finding& finding = report.findings.front();
  // A recording's first step is not replayed.
  const auto replayed = [&](int step) {
    return step == 0 || (step >= window.first && step < window.first + window.count);
  };
  if (!finding.saving_known || finding.saving >= finding.least_saving || !std::ranges::all_of(finding.steps, replayed))
    return;
  report.warnings.push_back({finding.kind, std::move(finding.ranks)});
  report.findings.clear();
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
  // Which ranks of a large job to replay is known only once the detectors have run.
  const bool large = std::ssize(timeline.ranks) > timeline.options.most_ranks_in_full;
  std::vector<RankTasks> tasks(timeline.ranks.size());
  NDT_RETURN_IF_ERROR(ParallelFor(timeline.ranks.size(), [&](size_t index) -> absl::Status {
    RankProfiler profiler(timeline, index);
    TaskBuilder task_builder(timeline, window.first, large ? 0 : window.count);
    NDT_RETURN_IF_ERROR(timeline.ForEachSummarisedStretch(index, [&](const RankTimeline& piece) {
      profiler.Add(piece);
      task_builder.Add(piece);
    }));
    report.ranks[index] = std::move(profiler).Finish();
    if (!large) tasks[index] = std::move(task_builder).Finish();
    return absl::OkStatus();
  }));
  SumUpRanks(timeline, report);
  SumUpKernels(timeline, report);
  SumUpRanges(report);
  SumUpSteps(timeline, report);
  SumUpInterludes(timeline, report);
  SumUpLinks(timeline, report);
  RunDetectors(timeline, detectors, report);
  ExplainFindings(timeline, report);
  if (large) NDT_RETURN_IF_ERROR(BuildTasksOfSomeReplicas(timeline, report, window, tasks));
  AddWhatIf(timeline, Replay(std::move(tasks), window.count), window, report);
  TurnSmallFindingIntoWarning(window, report);
  SortFindings(report.findings);
  report.ranks_by_suspicion = RanksBySuspicion(timeline, report.findings);
  report.verdict = ReachVerdict(timeline, report);
  return report;
}

}  // namespace ndtrace
