#include "daemon/analysis/what_if/what_if.h"

#include <algorithm>
#include <cmath>
#include <future>
#include <map>

#include "base/parallel.h"
#include "base/statistics.h"
#include "daemon/analysis/breakdown/thresholds.h"
#include "daemon/analysis/what_if/ideal_times.h"

namespace ndtrace {
namespace {

// Workers are tried one by one until this many tasks have been run, but never fewer than a handful.
constexpr size_t kWorkerBudget = size_t{1} << 24;
constexpr size_t kFewestWorkers = 4;
constexpr size_t kRunsAtOnce = 16;
// About how long a GPU takes to go from one kernel to the next, or to one on a stream that waited for it.
constexpr float kUsualGapNs = 5 * kMicrosecond;

// Returns the ranks whose own tasks are furthest above the ideal.
std::vector<int> LikeliestWorkers(const Replay& replay, const IdealTimes& ideal) {
  std::vector<std::pair<double, int>> excess(replay.ranks().size());
  ParallelFor(excess.size(), [&](size_t rank) {
    double excess_ns = 0;
    for (const Task& task : replay.ranks()[rank].tasks) {
      const TaskTimes times = ideal(rank, task);
      excess_ns += task.times.host_ns + task.times.work_ns - times.host_ns - times.work_ns;
    }
    excess[rank] = {replay.ranks()[rank].tasks.empty() ? HUGE_VAL : -excess_ns, rank};
    return absl::OkStatus();
  }).IgnoreError();
  std::erase_if(excess, [](const auto& rank) { return rank.first == HUGE_VAL; });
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

void RunScenarios(const Timeline& timeline, const Replay& replay, const ReplayWindow& window, const IdealTimes& ideal,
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
  for (size_t i = 0; i < scenarios.size(); ++i) scenarios[i].step_ns = window.MeanStepNs(runs[i]);
}

std::vector<double> MeasuredStepsNs(const Timeline& timeline, const Replay& replay, const ReplayWindow& window) {
  std::vector<double> steps_ns;
  JobTime began{-kMaxTime};
  for (const RankTasks& rank : replay.ranks()) began = rank.tasks.empty() ? began : std::max(began, rank.start);
  for (const JobStep& step : std::span(timeline.steps).subspan(window.first, window.count)) {
    steps_ns.push_back(timeline.capabilities.continuous_time ? step.end_ns - began : step.duration_ns);
    began = step.end_ns;
  }
  return steps_ns;
}

// Returns the figures that need no fault and no ideal times.
WhatIf CheckReplay(const Timeline& timeline, const Replay& replay, const ReplayWindow& window) {
  const auto without_gaps = [](uint32_t, const Task& task) {
    TaskTimes times = task.times;
    times.gap_ns = std::min(times.gap_ns, kUsualGapNs);
    times.latency_ns = std::min<float>(times.latency_ns, kUsualLatencyNs);
    return times;
  };
  const auto [replayed_ns, predicted_ns] = replay.RunMixed<2>(without_gaps, [](uint32_t, const Task&) { return 1; });
  const std::vector<double> measured_ns = MeasuredStepsNs(timeline, replay, window);
  std::vector<double> errors_ns;
  for (int step = 0; step < window.count; ++step) errors_ns.push_back(std::abs(predicted_ns[step] - measured_ns[step]));
  WhatIf what_if{.steps = window.count,
                 .measured_ns = window.MeanStepNs(measured_ns),
                 .replayed_ns = window.MeanStepNs(replayed_ns),
                 .error = Share(window.MeanStepNs(errors_ns), window.MeanStepNs(measured_ns))};
  double unmatched_ns = 0;
  for (const RankTasks& rank : replay.ranks())
    unmatched_ns = std::max(unmatched_ns, rank.unmatched_ns), what_if.ranks += !rank.tasks.empty();
  // One rank's wait is enough to hold the whole step at its measured length.
  if (what_if.ranks > 1 && unmatched_ns > kThresholds.max_replay_error * window.count * what_if.measured_ns) {
    what_if.doubt = WhatIf::Doubt::kUnmatchedCommunication;
  } else if (what_if.error > kThresholds.max_replay_error) {
    what_if.doubt = WhatIf::Doubt::kUnexplainedWaits;
  }
  return what_if;
}

// Times are only shortened, so that the ideal step cannot be the longer one. A source of whole passes has published
// slowdowns, by which the other ranks take over a long one's work; that definition holds wherever it is a gain.
IdealTimes ChooseIdealTimes(const Timeline& timeline, const Replay& replay, const ReplayWindow& window,
                            const UsualHosts& hosts, std::span<const KnownFault> faults) {
  if (!timeline.capabilities.every_kernel) {
    IdealTimes even(timeline, replay, window, hosts, faults, /*lengthens=*/true);
    const auto [measured_ns, even_ns] = replay.RunMixed<2>(even, [](uint32_t, const Task&) { return 1; });
    if (window.MeanStepNs(even_ns) <= window.MeanStepNs(measured_ns)) return even;
  }
  return {timeline, replay, window, hosts, faults, /*lengthens=*/false};
}

// `scenarios` begins with the ideal one. A rank that a fault is blamed on gets that fault's saving, so that the report
// has one figure for it.
void AddCauses(const Timeline& timeline, std::span<const KnownFault> faults, std::vector<Scenario> scenarios,
               WhatIf& what_if) {
  what_if.ideal_ns = scenarios.front().step_ns;
  what_if.slowdown = what_if.replayed_ns / what_if.ideal_ns;
  const auto cause = [&]<typename T>(T which, double slowdown, double lost_ns) {
    const double share = Share(lost_ns, what_if.replayed_ns - what_if.ideal_ns);
    return WhatIf::Cause<T>{which, slowdown, std::clamp(share, 0.0, 1.0)};
  };
  std::map<int, double> savings;  // By rank.
  for (size_t fault = 0; fault < faults.size(); ++fault) {
    for (const int index : faults[fault].indices) savings[index] = std::max(savings[index], what_if.savings[fault]);
  }
  for (const auto& [index, saving] : savings) {
    what_if.workers.push_back(cause(timeline.ranks[index].rank, 1 / (1 - saving), saving * what_if.replayed_ns));
  }
  for (const Scenario& each : scenarios) {
    const auto add = [&](auto& list, auto which) {
      list.push_back(cause(which, each.step_ns / what_if.ideal_ns, each.step_ns - what_if.ideal_ns));
    };
    if (each.kind == Scenario::kWorker && !savings.contains(each.which)) {
      add(what_if.workers, timeline.ranks[each.which].rank);
    }
    if (each.kind == Scenario::kStage) add(what_if.stages, each.which);
    if (each.kind == Scenario::kPhase) add(what_if.operations, static_cast<Phase>(each.which));
  }
  const auto sort = [](auto& list) {
    std::stable_sort(list.begin(), list.end(), [](const auto& a, const auto& b) { return a.slowdown > b.slowdown; });
  };
  sort(what_if.workers), sort(what_if.stages), sort(what_if.operations);
}

}  // namespace

WhatIf EstimateWhatIf(const Timeline& timeline, const Replay& replay, const ReplayWindow& window,
                      std::span<const KnownFault> faults) {
  WhatIf nothing{.doubt = WhatIf::Doubt::kNoSteps};
  if (replay.tasks() == 0) return nothing;
  std::future<WhatIf> checked = std::async(std::launch::async, [&] { return CheckReplay(timeline, replay, window); });
  const UsualHosts hosts(timeline, replay, window.count);
  const IdealTimes ideal = ChooseIdealTimes(timeline, replay, window, hosts, faults);
  std::vector<Scenario> scenarios = PlanScenarios(timeline, replay, ideal);
  std::vector<double> fixed_ns(faults.size());
  const size_t batches = (scenarios.size() + kRunsAtOnce - 1) / kRunsAtOnce;
  ParallelFor(batches + faults.size(), [&](size_t job) {
    if (job < batches) {
      const std::span<Scenario> rest = std::span(scenarios).subspan(job * kRunsAtOnce);
      RunScenarios(timeline, replay, window, ideal, rest.first(std::min(kRunsAtOnce, rest.size())));
    } else {
      const Fix& fix = faults[job - batches].fix;
      fixed_ns[job - batches] = window.MeanStepNs(replay.Run([&](uint32_t rank, const Task& task) {
        return hosts.Scale(rank, task, fix({rank, window.first + task.step, task.phase, task.group}));
      }));
    }
    return absl::OkStatus();
  }).IgnoreError();

  WhatIf what_if = checked.get();
  if (scenarios.front().step_ns <= 0 || what_if.replayed_ns <= 0) return nothing;
  for (const double ns : fixed_ns) what_if.savings.push_back(std::max(1 - ns / what_if.replayed_ns, 0.0));
  if (!what_if.doubt) AddCauses(timeline, faults, std::move(scenarios), what_if);
  return what_if;
}

}  // namespace ndtrace
