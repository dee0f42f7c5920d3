#include "daemon/analysis/diff.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/statistics.h"
#include "base/text.h"

namespace ndtrace {
namespace {

using Amounts = std::map<std::string, double>;

Amounts CostsOf(const Report& report) {
  const Breakdown& time = report.time;
  return {{"compute", time.compute},
          {"exposed transfer", Sum(time.transfer)},
          {"waiting for peers", Sum(time.wait)},
          {"pipeline bubble", time.bubble},
          {"idle, host late", time.idle_host},
          {"idle, stream waited", time.idle_stream}};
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
    return std::abs(a.after_ns - a.before_ns) > std::abs(b.after_ns - b.before_ns);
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

// The median deviation of the steps from their median.
double StepNoiseNs(const Analysed& capture) {
  std::vector<double> deviations_ns;
  for (const int step : SteadySteps(capture.timeline)) {
    deviations_ns.push_back(std::abs(capture.timeline.steps[step].duration_ns - capture.report.median_step_ns));
  }
  return Median(deviations_ns);
}

std::string Summarise(const Diff& diff, double noise_ns, const char* subject) {
  constexpr double kNotableOverlap = 0.05;
  const double change_ns = diff.step.after_ns - diff.step.before_ns;
  std::string summary = absl::StrCat(subject, " went from ", FormatDuration(diff.step.before_ns), " to ",
                                     FormatDuration(diff.step.after_ns));
  if (std::abs(change_ns) <= noise_ns) {
    summary += ", which is within the steps' own variation.";
  } else {
    const Diff::Change& most = diff.costs.front();
    absl::StrAppend(&summary, ", ", FormatShare(Share(std::abs(change_ns), diff.step.before_ns)),
                    change_ns > 0 ? " longer" : " shorter", ". The largest change is in ", most.name, ": ",
                    FormatDuration(most.before_ns), " to ", FormatDuration(most.after_ns), ".");
  }
  if (std::abs(diff.overlap_after - diff.overlap_before) >= kNotableOverlap) {
    absl::StrAppend(&summary, " Overlap ", diff.overlap_after < diff.overlap_before ? "fell" : "rose", " from ",
                    FormatShare(diff.overlap_before), " to ", FormatShare(diff.overlap_after), ".");
  }
  return summary;
}

}  // namespace

Diff Compare(const Analysed& before, const Analysed& after) {
  const auto step_ns = [](const Analysed& capture) {
    return capture.timeline.steps.empty() ? capture.report.duration_ns : capture.report.median_step_ns;
  };
  Diff diff{.step = {"step", step_ns(before), step_ns(after)},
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
  for (const std::string& warning : before.timeline.warnings) diff.warnings.push_back("First capture: " + warning);
  for (const std::string& warning : after.timeline.warnings) diff.warnings.push_back("Second capture: " + warning);

  const bool stepless = before.timeline.steps.empty();
  diff.summary =
      stepless != after.timeline.steps.empty()
          ? "Inconclusive: only one capture has steps, so a step is set against a whole recording."
          : Summarise(diff, StepNoiseNs(before) + StepNoiseNs(after), stepless ? "The recording" : "The step");
  return diff;
}

}  // namespace ndtrace
