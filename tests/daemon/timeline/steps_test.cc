#include "tests/support/simulated.h"

namespace ndtrace {
namespace {

using ::testing::ElementsAre;

// Each span of a whole step has that step's number, and no other span has one. For all ranks to record the same steps,
// hosts must wait for their GPUs now and then, as they do to log the loss.
void CheckStepsOfSpans(const Simulated& simulated) {
  const std::vector<int> whole = simulated.job.WholeSteps();
  ASSERT_EQ(simulated.timeline.steps.size(), whole.size()) << simulated.job.config().seed;
  simulated.ForEachSpan([&](const RankTimeline& rank, size_t span, const sim::Instruction& truth, const sim::Timing&) {
    // What lies between one optimizer and the next forward pass could be either step's.
    if (truth.microbatch < 0 && truth.phase != Phase::kOptimizer && !IsPipelinePhase(truth.phase)) return;
    if (rank.digest.spans[span].kernels == 0) return;
    const auto found = std::ranges::find(whole, truth.step);
    EXPECT_EQ(rank.labels[span].step, found == whole.end() ? -1 : found - whole.begin()) << PhaseName(truth.phase);
  });
}

TEST(Steps, HoldTheSameWorkOnEveryRank) {
  for (const uint64_t seed : Seeds(5'000, 60)) {
    sim::Config config = RandomJob(seed, 12);
    config.layout.logs_loss |= config.record_from > 0;
    config.ranges = seed % 3 == 0;
    ASSERT_OK_AND_ASSIGN(const Simulated simulated, Simulate(config));
    EXPECT_EQ(simulated.timeline.step_source, config.ranges ? "ranges" : "optimizer");
    CheckStepsOfSpans(simulated);
  }
}

TEST(Steps, AreFoundWithoutThePlugin) {
  for (const uint64_t seed : Seeds(5'100, 40)) {
    sim::Config config = RandomJob(seed, 12);
    config.layout.logs_loss |= config.record_from > 0;
    config.plugin = false;
    ASSERT_OK_AND_ASSIGN(const Simulated simulated, Simulate(config));
    CheckStepsOfSpans(simulated);
  }
}

TEST(Steps, AreFoundOnOneGpuWithoutNccl) {
  for (const int microbatches : {1, 3}) {
    ASSERT_OK_AND_ASSIGN(const Simulated simulated, Simulate({.layout = {.microbatches = microbatches}}));
    CheckStepsOfSpans(simulated);
    EXPECT_EQ(simulated.timeline.microbatches, microbatches);
    EXPECT_EQ(simulated.timeline.mesh.ToString(), "pp=1,dp=1,tp=1");
  }
}

// A period has no natural beginning, so one step may be lost to the two ends.
TEST(Steps, ComeFromThePeriodWithoutAKnownOptimizer) {
  for (const uint64_t seed : Seeds(5'200, 40)) {
    sim::Config config{.layout = seed % 8 == 0 ? sim::Layout{.microbatches = 2} : sim::RandomLayout(seed, 12),
                       .seed = seed,
                       .steps = 8,
                       .record_from = 1.5,
                       .record_to = 7.5};
    config.layout.named_optimizer = false;
    config.layout.logs_loss = true;
    SCOPED_TRACE(::testing::Message() << "seed " << seed << ", " << config.layout.ToString());
    ASSERT_OK_AND_ASSIGN(const Simulated simulated, Simulate(config));
    EXPECT_EQ(simulated.timeline.step_source, "period");
    EXPECT_NEAR(simulated.timeline.steps.size(), simulated.job.WholeSteps().size(), 1);
    CheckMesh(simulated);
    if (simulated.timeline.microbatches != 0) {
      EXPECT_EQ(simulated.timeline.microbatches, config.layout.microbatches);
    }
    for (const JobStep& step : simulated.timeline.steps) {
      EXPECT_NEAR(step.duration_ns, simulated.job.MeanStepNs(), 0.15 * simulated.job.MeanStepNs());
    }
  }
}

std::vector<int> WarmUpSteps(const Timeline& timeline) {
  std::vector<int> steps;
  for (int step = 0; step < timeline.steps.size(); ++step) {
    if (timeline.steps[step].warm_up) steps.push_back(step);
  }
  return steps;
}

TEST(Steps, OfWarmUpAreSetApart) {
  ASSERT_OK_AND_ASSIGN(const Simulated cold, Simulate({.layout = k3dLayout, .steps = 8, .warm_up_steps = 2}));
  EXPECT_THAT(WarmUpSteps(cold.timeline), ElementsAre(0, 1));
  ASSERT_EQ(cold.timeline.steps.size(), 8);
  EXPECT_NEAR(cold.timeline.steps[4].duration_ns, cold.job.MeanStepNs(), 0.05 * cold.job.MeanStepNs());

  ASSERT_OK_AND_ASSIGN(const Simulated warm,
                       Simulate({.layout = k3dLayout, .steps = 8, .warm_up_steps = 2, .record_from = 2.5}));
  EXPECT_THAT(WarmUpSteps(warm.timeline), ElementsAre());
}

}  // namespace
}  // namespace ndtrace
