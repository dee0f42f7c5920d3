#include "daemon/analysis/diff.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "absl/strings/str_join.h"
#include "base/statistics.h"
#include "base/text.h"

namespace ndtrace {
namespace {

using Amounts = std::map<std::string, double>;

Amounts CostsOf(const Report& report) {
  const Breakdown& time = report.time;
  return {{"compute", time.compute},
          {"exposed transfer", time.all_transfer()},
          {"waiting for peers", time.all_wait()},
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
  diff.warnings_before = before.timeline.warnings;
  diff.warnings_after = after.timeline.warnings;
  if (before.timeline.steps.empty()) diff.unit = Diff::kRecording;
  if (before.timeline.steps.empty() != after.timeline.steps.empty()) diff.unit = Diff::kMismatched;
  const double change_ns = std::abs(diff.step.growth_ns());
  diff.step_change = Share(change_ns, diff.step.before_ns);
  diff.within_noise = change_ns <= before.report.step_deviation_ns + after.report.step_deviation_ns;
  diff.overlap_changed = std::abs(diff.overlap_after - diff.overlap_before) >= kThresholds.overlap_change;
  return diff;
}

}  // namespace ndtrace
