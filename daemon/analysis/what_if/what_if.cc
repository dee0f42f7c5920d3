#include "daemon/analysis/what_if/what_if.h"

#include <algorithm>
#include <cmath>
#include <future>
#include <map>
#include <numeric>

#include "base/parallel.h"
#include "base/statistics.h"
#include "daemon/analysis/breakdown/profile.h"

namespace ndtrace {
namespace {

constexpr double kTaskBudget = 1 << 20;
constexpr int kMostReplayedSteps = 256;
// Workers are tried one by one until this many tasks have been run, but never fewer than a handful.
constexpr size_t kWorkerBudget = size_t{1} << 25;
constexpr size_t kFewestWorkers = 4;
constexpr size_t kRunsAtOnce = 16;

double Mean(std::span<const double> values) { return Share(std::reduce(values.begin(), values.end()), values.size()); }

// Each pass takes the mean of its kind over all ranks and steps, as if the work were shared out evenly. Each transfer
// takes the median of its kind and size. No host is later than the median one of its stage.
class IdealTimes {
 public:
  IdealTimes(const Timeline& timeline, const Replay& replay) : ranks_(replay.ranks().size()) {
    std::array<double, kPhaseCount> work_ns{}, passes{};
    std::vector<std::vector<float>> transfers_ns(transfer_ns_.size());
    std::map<int, std::vector<double>> host_by_stage;
    std::vector<double> host_ns(ranks_.size());
    for (size_t rank = 0; rank < ranks_.size(); ++rank) {
      std::vector<float>& pass_ns = ranks_[rank].pass_scales;
      for (const Task& task : replay.ranks()[rank].tasks) {
        host_ns[rank] += task.host_ns;
        takes_time_[static_cast<int>(task.phase)] |= task.work_ns > 0;
        if (task.communicates()) {
          transfers_ns[KindOf(task)].push_back(task.work_ns);
          continue;
        }
        pass_ns.resize(std::max<size_t>(pass_ns.size(), task.variant + 1));
        passes[static_cast<int>(task.phase)] += pass_ns[task.variant] == 0 && GpuWork(task) > 0;
        pass_ns[task.variant] += GpuWork(task);
        work_ns[static_cast<int>(task.phase)] += GpuWork(task);
      }
      if (!pass_ns.empty()) host_by_stage[timeline.stages[rank]].push_back(host_ns[rank]);
    }
    for (size_t kind = 0; kind < transfer_ns_.size(); ++kind)
      transfer_ns_[kind] = Median(std::move(transfers_ns[kind]));
    for (int phase = 0; phase < kPhaseCount; ++phase) pass_ns_[phase] = Share(work_ns[phase], passes[phase]);
    std::map<int, double> median_host_ns;
    for (auto& [stage, values] : host_by_stage) median_host_ns[stage] = Median(std::move(values));
    for (size_t rank = 0; rank < ranks_.size(); ++rank) {
      const double median_ns = median_host_ns[timeline.stages[rank]];
      ranks_[rank].host_scale = host_ns[rank] > median_ns ? median_ns / host_ns[rank] : 1;
      for (float& scale : ranks_[rank].pass_scales) scale = Share(1, scale);
    }
  }

  TaskTimes operator()(uint32_t rank, const Task& task) const {
    const double host_scale = ranks_[rank].host_scale;
    if (task.communicates()) return {task.Scaled(1, host_scale).gap_ns, transfer_ns_[KindOf(task)]};
    return task.Scaled(pass_ns_[static_cast<int>(task.phase)] * ranks_[rank].pass_scales[task.variant], host_scale);
  }

  bool takes_time(int phase) const { return takes_time_[phase]; }

 private:
  static constexpr size_t kSizes = 65;
  struct RankScales {
    std::vector<float> pass_scales;  // One over each pass's duration.
    double host_scale = 1;
  };

  static size_t KindOf(const Task& task) { return static_cast<size_t>(task.phase) * kSizes + task.variant; }
  static double GpuWork(const Task& task) { return task.Scaled(1, 0).work_ns; }

  std::vector<RankScales> ranks_;
  std::array<bool, kPhaseCount> takes_time_{};
  std::array<double, kPhaseCount> pass_ns_{};
  std::array<double, kPhaseCount * kSizes> transfer_ns_{};
};

// Returns the ranks whose own tasks are furthest above the ideal.
std::vector<int> LikeliestWorkers(const Replay& replay, const IdealTimes& ideal) {
  std::vector<std::pair<double, int>> excess(replay.ranks().size());
  ParallelFor(excess.size(), [&](size_t rank) {
    double excess_ns = 0;
    for (const Task& task : replay.ranks()[rank].tasks) {
      const TaskTimes times = ideal(rank, task);
      excess_ns += task.gap_ns + task.work_ns - times.gap_ns - times.work_ns;
    }
    excess[rank] = {-excess_ns, rank};
    return absl::OkStatus();
  }).IgnoreError();
  std::ranges::sort(excess);
  excess.resize(std::min(excess.size(), std::max(kFewestWorkers, kWorkerBudget / replay.tasks())));
  std::vector<int> workers;
  workers.reserve(excess.size());
  for (const auto& [ignored, rank] : excess) workers.push_back(rank);
  return workers;
}

// A replay in which this worker, stage or phase is as it was measured, and the rest is ideal.
struct Scenario {
  enum Kind : uint8_t { kWorker, kStage, kPhase, kNothing };
  Kind kind;
  int which = 0;
  double step_ns = 0;
};

// In the first scenario, everything is ideal.
std::vector<Scenario> PlanScenarios(const Timeline& timeline, const Replay& replay, const IdealTimes& ideal) {
  std::vector<Scenario> scenarios = {{Scenario::kNothing}};
  for (const int worker : LikeliestWorkers(replay, ideal)) scenarios.push_back({Scenario::kWorker, worker});
  const int stages = timeline.mesh.size(kPp);
  for (int stage = 0; stages > 1 && stage < stages; ++stage) scenarios.push_back({Scenario::kStage, stage});
  for (int phase = 0; phase < kPhaseCount; ++phase) {
    if (ideal.takes_time(phase)) scenarios.push_back({Scenario::kPhase, phase});
  }
  return scenarios;
}

void RunScenarios(const Timeline& timeline, const Replay& replay, const IdealTimes& ideal,
                  std::span<Scenario> scenarios) {
  std::vector<uint32_t> by_rank(timeline.ranks.size());
  std::array<uint32_t, kPhaseCount> by_phase{};
  for (size_t i = 0; i < scenarios.size(); ++i) {
    const Scenario& scenario = scenarios[i];
    if (scenario.kind == Scenario::kPhase) by_phase[scenario.which] |= 1 << i;
    if (scenario.kind == Scenario::kWorker) by_rank[scenario.which] |= 1 << i;
    for (size_t rank = 0; scenario.kind == Scenario::kStage && rank < by_rank.size(); ++rank) {
      by_rank[rank] |= (timeline.stages[rank] == scenario.which) << i;
    }
  }
  const auto runs = replay.RunMixed<kRunsAtOnce>(
      ideal, [&](uint32_t rank, const Task& task) { return by_rank[rank] | by_phase[static_cast<int>(task.phase)]; });
  for (size_t i = 0; i < scenarios.size(); ++i) scenarios[i].step_ns = MeanStepNs(timeline, runs[i]);
}

// Returns the figures that need no ideal times.
WhatIf ReplayAsMeasured(const Timeline& timeline, const Replay& replay, ReplayWindow window) {
  WhatIf what_if{.steps = window.count, .critical_shares = replay.CriticalShares()};
  const std::vector<double> replayed_ns = replay.Run([](uint32_t, const Task& task) { return task.Scaled(1, 1); });
  std::vector<double> measured_ns, errors;
  JobTime began{-kMaxTime};
  for (const RankTasks& rank : replay.ranks()) began = rank.tasks.empty() ? began : std::max(began, rank.start);
  for (int step = 0; step < window.count; ++step) {
    const JobStep& measured = timeline.steps[window.first + step];
    const JobTime ended{measured.end_ns};
    measured_ns.push_back(timeline.capabilities.continuous_time ? ended - began : measured.duration_ns);
    began = ended;
    errors.push_back(Share(std::abs(replayed_ns[step] - measured_ns.back()), measured_ns.back()));
  }
  what_if.error = Median(errors);
  what_if.measured_ns = MeanStepNs(timeline, measured_ns);
  what_if.replayed_ns = MeanStepNs(timeline, replayed_ns);
  return what_if;
}

}  // namespace

ReplayWindow ChooseWindow(const Timeline& timeline) {
  double spans = 1;
  for (const Rank& rank : timeline.ranks) spans += rank.head().spans();
  const int steady = SteadySteps(timeline).size();
  const double affordable = kTaskBudget / spans * static_cast<double>(timeline.steps.size());
  const int count = std::min<int>(steady, std::clamp<double>(affordable, 2, kMostReplayedSteps));
  return {static_cast<int>(timeline.steps.size()) - count, count};
}

double MeanStepNs(const Timeline& timeline, const std::vector<double>& steps_ns) {
  return Mean(std::span(steps_ns).subspan(steps_ns.size() > 1 && timeline.capabilities.continuous_time ? 1 : 0));
}

WhatIf EstimateWhatIf(const Timeline& timeline, const Replay& replay, ReplayWindow window) {
  if (replay.tasks() == 0) return {};
  std::future<WhatIf> measured =
      std::async(std::launch::async, [&] { return ReplayAsMeasured(timeline, replay, window); });
  const IdealTimes ideal(timeline, replay);
  std::vector<Scenario> scenarios = PlanScenarios(timeline, replay, ideal);
  ParallelFor((scenarios.size() + kRunsAtOnce - 1) / kRunsAtOnce, [&](size_t batch) {
    const std::span<Scenario> rest = std::span(scenarios).subspan(batch * kRunsAtOnce);
    RunScenarios(timeline, replay, ideal, rest.first(std::min(kRunsAtOnce, rest.size())));
    return absl::OkStatus();
  }).IgnoreError();

  WhatIf what_if = measured.get();
  what_if.ideal_ns = scenarios.front().step_ns;
  if (what_if.ideal_ns <= 0) return {};
  what_if.slowdown = what_if.replayed_ns / what_if.ideal_ns;
  const auto slowdown = [&](const Scenario& scenario) { return scenario.step_ns / what_if.ideal_ns; };
  std::ranges::stable_sort(scenarios, std::greater(), slowdown);
  for (const Scenario& each : scenarios) {
    const double share = Share(each.step_ns - what_if.ideal_ns, what_if.replayed_ns - what_if.ideal_ns);
    const auto add = [&](auto& list, auto which) {
      list.push_back({which, slowdown(each), std::clamp(share, 0.0, 1.0)});
    };
    if (each.kind == Scenario::kWorker) add(what_if.workers, GlobalRank{timeline.ranks[each.which].rank});
    if (each.kind == Scenario::kStage) add(what_if.stages, each.which);
    if (each.kind == Scenario::kPhase) add(what_if.operations, static_cast<Phase>(each.which));
  }
  return what_if;
}

}  // namespace ndtrace
