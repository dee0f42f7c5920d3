#include "daemon/analysis/what_if/what_if.h"

#include <nlohmann/json.hpp>

#include "daemon/analysis/what_if/dependencies.h"
#include "daemon/analysis/what_if/task_builder.h"
#include "daemon/output/render.h"
#include "tests/support/simulated.h"

namespace ndtrace {
namespace {

using ::testing::HasSubstr;

// A task as it was seen, in milliseconds.
struct SeenTask {
  Phase phase;
  double launch, start, end;
  bool copies_to_host = false;
};

// Replays one rank with some of its times changed, and returns the milliseconds until its last task ends.
double ReplayedMs(const std::vector<SeenTask>& seen, TimeFactors compute, TimeFactors transfers = {}) {
  RankTasks rank;
  std::vector<TaskRecord> records;
  const auto ns = [](double ms) { return static_cast<int64_t>(ms * kMillisecond); };
  for (const SeenTask& task : seen) {
    rank.tasks.push_back(
        {.times = {.work_ns = static_cast<float>(ns(task.end - task.start))}, .phase = task.phase, .launched = true});
    records.push_back({.launch_ns = ns(task.launch),
                       .start_ns = ns(task.start),
                       .end_ns = ns(task.end),
                       .kernels = 1,
                       .stream = !IsComputePhase(task.phase),
                       .copies_to_host = task.copies_to_host});
  }
  InferDependencies(records, rank);
  const std::vector<double> steps_ns = Replay({rank}, 1).Run([&](uint32_t, const Task& task) {
    const TimeFactors& factors = task.communicates() ? transfers : compute;
    return task.Scaled(factors.gpu, factors.host, 0);
  });
  return steps_ns.front() / kMillisecond;
}

TEST(Dependencies, ALateHostDoesNotMakeBackwardWaitForReductions) {
  const std::vector<SeenTask> seen = {{Phase::kBackward, 0, 0, 10},
                                      {Phase::kGradsAllReduce, 0.01, 10, 18},
                                      {Phase::kBackward, 20, 20, 30},
                                      {Phase::kGradsAllReduce, 20.01, 30, 38},
                                      {Phase::kOptimizer, 40, 40, 41}};
  EXPECT_NEAR(ReplayedMs(seen, {}), 41, 0.1);
  // The first reduction runs beside the second pass, and the optimizer waits for the last.
  EXPECT_NEAR(ReplayedMs(seen, {.host = 0}, {.host = 0}), 29, 0.1);
}

TEST(Dependencies, ComputeNeedsTheGatherThatWasHiddenBeforeIt) {
  const std::vector<SeenTask> seen = {
      {Phase::kParamsAllGather, 0, 0, 8}, {Phase::kForward, 0.01, 0.03, 10}, {Phase::kForward, 0.02, 10, 20}};
  EXPECT_NEAR(ReplayedMs(seen, {}), 20, 0.1);
  EXPECT_NEAR(ReplayedMs(seen, {.gpu = 0.5}), 8 + 5, 0.1);
}

TEST(Dependencies, AHostThatReadsTheLossFollowsItsGpu) {
  const std::vector<SeenTask> seen = {{Phase::kForward, 0, 0, 10, true}, {Phase::kForward, 13, 13, 23}};
  EXPECT_NEAR(ReplayedMs(seen, {.gpu = 0.5}), 5 + 3 + 5, 0.1);
  EXPECT_NEAR(ReplayedMs(seen, {.gpu = 2}), 20 + 3 + 20, 0.1);
}

TEST(Dependencies, AFasterGpuDoesNotHelpAHostThatSetsThePace) {
  std::vector<SeenTask> seen;
  for (int ms = 0; ms < 20; ++ms) seen.push_back({Phase::kForward, 1.0 * ms, 1.0 * ms, ms + 0.8});
  EXPECT_NEAR(ReplayedMs(seen, {.gpu = 0.5}), 19.4, 0.1);
}

TEST(WhatIf, SavingsAreWithinFourPointsOfARunWithoutTheFault) {
  const sim::Layout layouts[] = {{.dp = 4, .microbatches = 2, .layers = 6, .layer_bytes = 256 << 20},
                                 {.dp = 4, .sharding = sim::Sharding::kFsdp, .layers = 6, .layer_bytes = 256 << 20},
                                 {.pp = 2, .dp = 2, .schedule = sim::Schedule::kZbv, .microbatches = 4, .chunks = 2}};
  const sim::Fault faults[] = {
      {sim::Fault::kSlowGpu, 1, 0.4}, {sim::Fault::kSlowHost, 2, 0.5}, {sim::Fault::kPauses, 3, 1.5, 4, 2}};
  for (const sim::Layout& layout : layouts) {
    for (const sim::Fault& fault : faults) {
      SCOPED_TRACE(layout.ToString() + ", " + std::string(sim::kFaultNames[fault.kind]));
      ASSERT_OK_AND_ASSIGN(const Simulated simulated, Simulate({.layout = layout, .fault = fault, .steps = 17}));
      ASSERT_OK_AND_ASSIGN(const Report report, Analyse(simulated.timeline));
      ASSERT_OK_AND_ASSIGN(const double slowdown, sim::TrueSlowdown(simulated.job));
      ASSERT_FALSE(report.findings.empty());
      const double saving = report.findings.front().saving;
      EXPECT_NEAR(saving, 1 - 1 / slowdown, 0.04);
      ASSERT_EQ(report.what_if.doubt, std::nullopt);
      EXPECT_EQ(report.what_if.workers.front().which, fault.rank);
      EXPECT_DOUBLE_EQ(report.what_if.workers.front().slowdown, 1 / (1 - saving));
      EXPECT_GE(report.what_if.slowdown, 1 / (1 - saving) - 1e-6);
    }
  }
}

TEST(WhatIf, TheMeasuredTimesGiveTheMeasuredStepAndIdealOnesNoLongerOne) {
  for (const uint64_t seed : Seeds(1, 20)) {
    ASSERT_OK_AND_ASSIGN(const Simulated simulated, Simulate(RandomJob(seed, 8)));
    SCOPED_TRACE(simulated.job.layout().ToString());
    ASSERT_OK_AND_ASSIGN(const Report report, Analyse(simulated.timeline));
    ASSERT_EQ(report.what_if.doubt, std::nullopt);
    EXPECT_NEAR(report.what_if.replayed_ns / report.what_if.measured_ns, 1, 0.005);
    EXPECT_LE(report.what_if.ideal_ns, report.what_if.replayed_ns * (1 + 1e-6));
    EXPECT_LT(report.what_if.slowdown, 1.1);
  }
}

TEST(WhatIf, WaitsThatNoDependencyExplainsShowInTheError) {
  ASSERT_OK_AND_ASSIGN(const Simulated simulated, Simulate({.layout = {.dp = 2}}));
  const Timeline& timeline = simulated.timeline;
  const ReplayWindow window = ChooseWindow(timeline);
  const auto estimate = [&](bool hide_work) {
    std::vector<RankTasks> ranks;
    for (size_t index = 0; index < timeline.ranks.size(); ++index) {
      TaskBuilder builder(timeline, window.first, window.count);
      builder.Add(timeline.Load(index).value());
      ranks.push_back(std::move(builder).Finish());
      // As if each backward pass had waited for its own length, and the capture did not show for what.
      for (Task& task : ranks.back().tasks) {
        if (hide_work && task.phase == Phase::kBackward) task.times.gap_ns += std::exchange(task.times.work_ns, 0);
      }
    }
    return EstimateWhatIf(timeline, Replay(std::move(ranks), window.count), window, {});
  };
  EXPECT_LT(estimate(false).error, 0.01);
  const WhatIf what_if = estimate(true);
  EXPECT_NEAR(what_if.replayed_ns / what_if.measured_ns, 1, 0.01);
  EXPECT_GT(what_if.error, 0.3);
  EXPECT_EQ(what_if.doubt, WhatIf::Doubt::kUnexplainedWaits);
}

TEST(WhatIf, HasNoFiguresWhereWaitsCannotBeToldFromTransfers) {
  ASSERT_OK_AND_ASSIGN(const Simulated simulated,
                       Simulate({.layout = {.dp = 4}, .fault = {sim::Fault::kSlowGpu, 1, 1}, .plugin = false}));
  ASSERT_OK_AND_ASSIGN(const Report report, Analyse(simulated.timeline));
  const auto json = nlohmann::json::parse(RenderJson(simulated.timeline, report, ""));
  EXPECT_EQ(json["findings"][0]["kind"], "slow_gpu");
  EXPECT_EQ(json["findings"][0]["saving"], nullptr);
  EXPECT_EQ(json["what_if"]["slowdown"], nullptr);
  EXPECT_EQ(json["what_if"]["ideal_ns"], nullptr);
  EXPECT_THAT(json["what_if"]["reason"].get<std::string>(), HasSubstr("not matched across ranks"));
}

TEST(ReplayWindow, ALongJobsFewPausesAreReplayedAndCountAsOftenAsTheyOccur) {
  Timeline timeline;
  timeline.steps.resize(4000, {.duration_ns = 100});
  for (const int step : {10, 1500}) timeline.steps[step].duration_ns = 20'100;
  const ReplayWindow window = ChooseWindow(timeline);
  ASSERT_LT(window.count, 1490);
  std::vector<double> steps_ns;
  for (int step = 0; step < window.count; ++step) steps_ns.push_back(timeline.steps[window.first + step].duration_ns);
  EXPECT_NEAR(window.MeanStepNs(steps_ns), 110, 0.01);
}

}  // namespace
}  // namespace ndtrace
