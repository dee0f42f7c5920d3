#include "daemon/analysis/diff.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "absl/strings/str_join.h"
#include "base/statistics.h"
#include "base/text.h"

namespace ndtrace {
namespace {

using Amounts = std::map<std::string, double>;

Amounts CostsOf(const Report& report) {
  const Breakdown& time = report.time;
  return {{"compute_ns", time.compute},
          {"transfer_ns", time.all_transfer()},
          {"wait_ns", time.all_wait()},
          {"bubble_ns", time.bubble},
          {"copy_ns", time.copy},
          {"idle_host_ns", time.idle_host},
          {"idle_stream_ns", time.idle_stream}};
}

Amounts PhasesOf(const Report& report) {
  Amounts phases;
  for (int phase = 0; phase < kPhaseCount; ++phase) {
    if (report.phase_ns[phase] > 0) phases[std::string(PhaseName(static_cast<Phase>(phase)))] = report.phase_ns[phase];
  }
  return phases;
}

Amounts KernelsOf(const Report& report) {
  Amounts kernels;
  for (const KernelReport& kernel : report.kernels) kernels[Demangle(kernel.name)] += kernel.step_ns;
  return kernels;
}

std::vector<Diff::Change> ChangesBetween(Amounts before, Amounts after) {
  for (const auto& [name, ns] : after) before.try_emplace(name);
  std::vector<Diff::Change> changes;
  for (const auto& [name, ns] : before) changes.push_back({name, ns, after[name]});
  std::stable_sort(changes.begin(), changes.end(), [](const Diff::Change& a, const Diff::Change& b) {
    return std::abs(a.growth_ns()) > std::abs(b.growth_ns());
  });
  return changes;
}

std::map<std::string, std::string> SettingsOf(const Timeline& timeline) {
  // These name a run or a rank; they do not configure it.
  static constexpr std::string_view kIdentities[] = {
      "LOCAL_RANK",          "MASTER_", "SLURM_", "TORCHELASTIC_", "NDTRACE_POD", "NCCL_HOSTID", "NCCL_PROFILER_PLUGIN",
      "CUDA_VISIBLE_DEVICES"};
  constexpr size_t kMostValues = 4;
  std::map<std::string, std::set<std::string>> values = {{"mesh", {timeline.mesh.ToString()}},
                                                         {"microbatches", {std::to_string(timeline.microbatches)}}};
  for (const Rank& rank : timeline.ranks) {
    values["GPU"].insert(rank.gpu_name);
    for (const pb::Setting& setting : rank.process().settings()) {
      if (std::ranges::any_of(kIdentities, [&](auto prefix) { return setting.name().starts_with(prefix); })) continue;
      if (values[setting.name()].size() < kMostValues) values[setting.name()].insert(setting.value());
    }
  }
  std::map<std::string, std::string> settings;
  for (const auto& [name, all] : values) settings[name] = absl::StrJoin(all, ", ");
  return settings;
}

// A capture with no steps counts as one long step.
std::vector<double> DurationsOf(const Analysed& capture, const StepTimes& times) {
  std::vector<double> durations_ns;
  for (const int step : times.steps) durations_ns.push_back(capture.timeline.steps[step].duration_ns);
  if (durations_ns.empty()) durations_ns.push_back(capture.report.duration_ns);
  std::ranges::sort(durations_ns);
  return durations_ns;
}

double MeanOf(std::span<const double> values) {
  return Share(std::reduce(values.begin(), values.end()), values.size());
}

double StandardDeviation(std::span<const double> values) {
  const double mean = MeanOf(values);
  double squares = 0;
  for (const double value : values) squares += (value - mean) * (value - mean);
  return std::sqrt(Share(squares, static_cast<double>(values.size()) - 1));
}

Diff::Times CompareTimes(const Analysed& before, const StepTimes& old_times, const Analysed& after,
                         const StepTimes& new_times) {
  const std::vector<double> old_ns = DurationsOf(before, old_times), new_ns = DurationsOf(after, new_times);
  const auto p99_ns = [](const StepTimes& times, std::span<const double> ns) {
    return times.steps.empty() ? ns.back() : times.p99_ns;
  };
  Diff::Times times{.kind = old_times.kind,
                    .median = {"median", Median(old_ns), Median(new_ns)},
                    .mean = {"mean", MeanOf(old_ns), MeanOf(new_ns)},
                    .p99 = {"p99", p99_ns(old_times, old_ns), p99_ns(new_times, new_ns)}};
  constexpr double kNormalDeviations = 1.48;  // A normal distribution's standard deviation over its median deviation.
  const double old_spread_ns = kNormalDeviations * old_times.deviation_ns,
               new_spread_ns = kNormalDeviations * new_times.deviation_ns;
  const auto [least_drift, most_drift] = kThresholds.run_drift_share;
  const double drift_ns = std::clamp(kThresholds.run_drift_deviations * std::max(old_spread_ns, new_spread_ns),
                                     least_drift * times.median.before_ns, most_drift * times.median.before_ns);
  const auto noise_ns = [&](double old_deviation_ns, double new_deviation_ns) {
    const double error_ns =
        std::hypot(old_deviation_ns / std::sqrt(old_ns.size()), new_deviation_ns / std::sqrt(new_ns.size()));
    return std::max(kThresholds.change_standard_errors * error_ns, drift_ns);
  };
  // Long steps that only the slower capture has are the change, so they must not count as the mean's variation.
  const double deviation_ns = StandardDeviation(times.mean.growth_ns() > 0 ? old_ns : new_ns);
  const double median_noise_ns = noise_ns(old_spread_ns, new_spread_ns),
               mean_noise_ns = noise_ns(deviation_ns, deviation_ns);
  const double median_ns = std::abs(times.median.growth_ns()), mean_ns = std::abs(times.mean.growth_ns());
  if (median_ns > median_noise_ns && (mean_ns <= mean_noise_ns || median_ns >= kThresholds.most_of_excess * mean_ns)) {
    times.outcome = Diff::Times::kShifted;
  } else if (mean_ns > mean_noise_ns) {
    const auto without_longest = [](std::span<const double> ns) {
      return MeanOf(ns.first(std::max<size_t>(ns.size() - 1, 1)));
    };
    const double rest_ns = std::abs(without_longest(new_ns) - without_longest(old_ns));
    times.outcome = rest_ns > std::min(mean_noise_ns, mean_ns / 3) ? Diff::Times::kTail : Diff::Times::kOneStep;
  }
  return times;
}

std::vector<Finding> FindingsOnlyIn(const Report& report, const Report& other) {
  std::vector<Finding> findings;
  std::ranges::copy_if(report.findings, std::back_inserter(findings), [&](const Finding& own) {
    const auto same = [&](const Finding& each) {
      return each.kind == own.kind && each.ranks.global == own.ranks.global;
    };
    return std::ranges::none_of(other.findings, same);
  });
  return findings;
}

}  // namespace

Diff Compare(const Analysed& before, const Analysed& after) {
  Diff diff{.step = CompareTimes(before, before.report.steady, after, after.report.steady),
            .findings_gone = FindingsOnlyIn(before.report, after.report),
            .findings_new = FindingsOnlyIn(after.report, before.report),
            .overlap_before = before.report.overlap_ratio,
            .overlap_after = after.report.overlap_ratio,
            .costs = ChangesBetween(CostsOf(before.report), CostsOf(after.report)),
            .phases = ChangesBetween(PhasesOf(before.report), PhasesOf(after.report)),
            .kernels = ChangesBetween(KernelsOf(before.report), KernelsOf(after.report))};
  auto old_settings = SettingsOf(before.timeline), new_settings = SettingsOf(after.timeline);
  // A very short process, or an imported trace, may not name its GPU.
  if (old_settings["GPU"].empty() || new_settings["GPU"].empty()) old_settings["GPU"] = new_settings["GPU"];
  for (const auto& [name, value] : new_settings) old_settings.try_emplace(name);
  for (const auto& [name, value] : old_settings) {
    if (value != new_settings[name]) diff.settings.push_back({name, value, new_settings[name]});
  }
  diff.warnings_before = before.timeline.warnings;
  diff.warnings_after = after.timeline.warnings;
  if (before.timeline.steps.empty()) diff.unit = Diff::kRecording;
  if (before.timeline.steps.empty() != after.timeline.steps.empty()) diff.unit = Diff::kMismatched;
  const std::vector<StepTimes>&old_kinds = before.report.step_kinds, &new_kinds = after.report.step_kinds;
  for (const StepTimes& times : old_kinds) {
    const auto same = std::ranges::find(new_kinds, times.kind, &StepTimes::kind);
    if (same != new_kinds.end() && old_kinds.size() + new_kinds.size() > 2)
      diff.kinds.push_back(CompareTimes(before, times, after, *same));
  }
  diff.overlap_changed = std::abs(diff.overlap_after - diff.overlap_before) >= kThresholds.overlap_change;
  return diff;
}

}  // namespace ndtrace
