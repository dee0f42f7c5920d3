// The timeline against the simulator's truth, for the traffic of real jobs.

#include <map>
#include <set>

#include "absl/strings/str_cat.h"
#include "tests/support/simulated.h"

namespace ndtrace {
namespace {

using sim::Instruction;
using sim::Traffic;

void ForEachJobWith(Traffic traffic, int jobs, const auto& check) {
  for (const uint64_t seed : Seeds(7'000, jobs)) {
    const sim::Config config = sim::RandomJobWith(traffic, seed);
    SCOPED_TRACE(absl::StrCat("seed ", seed, ", ", config.layout.ToString()));
    ASSERT_OK_AND_ASSIGN(const Simulated simulated, Simulate(config));
    check(simulated);
  }
}

// The first step may be one with the start-up. Returns how many steps come before the timeline's first.
int CheckStepCount(const Simulated& simulated) {
  const int missed = simulated.job.config().steps - simulated.timeline.steps.size();
  EXPECT_THAT(missed, ::testing::AnyOf(0, 1));
  return missed;
}

// Passes lie in the step that launched them, and those of interludes in none.
void CheckStepsOfPasses(const Simulated& simulated) {
  const int missed = CheckStepCount(simulated);
  bool right = true;
  for (int rank = 0; rank < simulated.job.world_size() && right; ++rank) {
    ASSERT_OK_AND_ASSIGN(const RankTimeline loaded, simulated.timeline.Load(rank));
    for (size_t span = 0; span < loaded.labels.size() && right; ++span) {
      if (loaded.digest.spans[span].busy_ns < 100 * kMicrosecond) continue;
      const Instruction& truth = simulated.job.program(rank)[simulated.InstructionOf(rank, loaded.digest.spans[span])];
      if (truth.phase != Phase::kForward && truth.phase != Phase::kBackward) continue;
      const int step = truth.interlude == Instruction::kInStep ? truth.step - missed : -1;
      right = loaded.labels[span].step == step;
      EXPECT_TRUE(right) << "span " << span << " of rank " << rank << " is in step " << loaded.labels[span].step
                         << ", not " << step;
    }
  }
}

// What follows the last step is between no two.
void CheckInterludes(const Simulated& simulated, InterludeKind kind, int period) {
  const int steps = simulated.job.config().steps, missed = CheckStepCount(simulated);
  std::vector<std::string> found, right;
  for (const Interlude& each : simulated.timeline.interludes) {
    if (each.after_step + missed == steps - 1) continue;
    found.push_back(absl::StrCat(std::string(InterludeKindName(each.kind)), " after ", each.after_step + missed));
  }
  for (int step = period - 1; period > 0 && step < steps - 1; step += period) {
    right.push_back(absl::StrCat(std::string(InterludeKindName(kind)), " after ", step));
  }
  EXPECT_EQ(found, right);
}

void CheckTraining(const Simulated& simulated) {
  CheckStepsOfPasses(simulated);
  CheckMesh(simulated);
  EXPECT_EQ(simulated.timeline.microbatches, simulated.job.layout().microbatches);
  for (const JobStep& step : simulated.timeline.steps) EXPECT_EQ(step.kind, StepKind::kTrain);
}

TEST(Traffic, EvaluationsAreInterludes) {
  ForEachJobWith(Traffic::kEvaluations, 20, [](const Simulated& simulated) {
    CheckTraining(simulated);
    CheckInterludes(simulated, InterludeKind::kEvaluation, simulated.job.config().interludes.evaluation_period);
  });
}

TEST(Traffic, CheckpointsAreInterludesEvenIfOneRankWritesThem) {
  ForEachJobWith(Traffic::kCheckpoints, 20, [](const Simulated& simulated) {
    CheckTraining(simulated);
    CheckInterludes(simulated, InterludeKind::kCheckpoint, simulated.job.config().interludes.checkpoint_period);
  });
}

TEST(Traffic, AFaultThatComesAndGoesIsNeitherAnInterludeNorWarmUp) {
  for (const uint64_t seed : Seeds(7'100, 30)) {
    const sim::Config config = sim::WithRandomUnevenFault(sim::RandomJobWith(Traffic::kPlain, seed));
    SCOPED_TRACE(absl::StrCat("seed ", seed, ", ", std::string(sim::kFaultNames[config.fault.kind])));
    ASSERT_OK_AND_ASSIGN(const Simulated simulated, Simulate(config));
    CheckTraining(simulated);
    CheckInterludes(simulated, InterludeKind::kOther, 0);
    EXPECT_LE(std::ranges::count_if(simulated.timeline.steps, &JobStep::warm_up), 1);
  }
}

TEST(Traffic, EachPrefillAndEachDecodeIsAStep) {
  ForEachJobWith(Traffic::kServing, 6, [](const Simulated& simulated) {
    const int missed = CheckStepCount(simulated);
    std::string found, right;
    for (int step = 0; step < simulated.timeline.steps.size(); ++step) {
      found += StepKindName(simulated.timeline.steps[step].kind).front();
      right += sim::IsPrefill(simulated.job.config(), step + missed) ? 'p' : 'd';
    }
    EXPECT_EQ(found, right);
    EXPECT_TRUE(CheckMesh(simulated));
    EXPECT_EQ(simulated.timeline.ranks[0].head().unattributed(), 0);
  });
}

TEST(Traffic, AnOptimizerOnTheCpuEndsItsStep) {
  ForEachJobWith(Traffic::kCpuOptimizer, 8, [](const Simulated& simulated) {
    CheckTraining(simulated);
    CheckInterludes(simulated, InterludeKind::kOther, 0);
    ASSERT_OK_AND_ASSIGN(const RankTimeline rank, simulated.timeline.Load(0));
    std::set<std::string_view> phases;
    for (size_t span = 0; span < rank.labels.size(); ++span) {
      const Span& own = rank.digest.spans[span];
      if (rank.labels[span].step >= 0 && own.to_host_bytes + own.to_device_bytes > (1 << 20)) {
        phases.insert(PhaseName(rank.labels[span].phase));
      }
    }
    EXPECT_THAT(phases, ::testing::ElementsAre("optimizer"));
  });
}

TEST(Traffic, ARingOfAllToAllsIsContextParallelism) {
  ForEachJobWith(Traffic::kAllToAllRing, 10, [](const Simulated& simulated) {
    CheckTraining(simulated);
    EXPECT_EQ(simulated.timeline.mesh.size(kCp), simulated.job.layout().cp);
    EXPECT_LE(simulated.timeline.mesh.size(kEp), 1);
  });
}

// "F3.1" is the forward pass of microbatch 3 in chunk 1. B is a whole backward pass, and I and W are its halves.
std::string PassName(Phase phase, int gradients, int microbatch, int chunk) {
  return absl::StrCat(std::string(1, phase == Phase::kForward ? 'F' : "BIW"[gradients]), microbatch, ".", chunk, " ");
}

TEST(Traffic, EachPassOfAZeroBubbleScheduleHasItsMicrobatchChunkAndHalf) {
  ForEachJobWith(Traffic::kSplitBackward, 18, [](const Simulated& simulated) {
    const sim::Layout& layout = simulated.job.layout();
    const Timeline& timeline = simulated.timeline;
    CheckTraining(simulated);
    EXPECT_EQ(timeline.schedule.name(), layout.schedule == sim::Schedule::kDualPipeV ? "dualpipe" : "zero-bubble");
    EXPECT_EQ(timeline.schedule.v_shaped, layout.v_shaped());
    EXPECT_EQ(timeline.chunks, layout.chunks);
    for (int rank = 0; rank < layout.world_size(); rank += layout.world_size() / layout.pp) {
      std::string found, right;
      for (const Instruction& each : simulated.job.program(rank)) {
        if (each.step != simulated.job.config().steps - 1 || each.kind != Instruction::kKernels) continue;
        if (each.phase != Phase::kForward && each.phase != Phase::kBackward) continue;
        const std::string name = PassName(each.phase, each.gradients, each.microbatch, each.chunk);
        if (!right.ends_with(name)) right += name;
      }
      ASSERT_OK_AND_ASSIGN(const RankTimeline loaded, timeline.Load(rank));
      for (const Pass& pass : loaded.passes) {
        if (pass.step + 1 != timeline.steps.size() || pass.phase == Phase::kOptimizer) continue;
        found += PassName(pass.phase, pass.gradients, pass.microbatch, pass.chunk);
      }
      EXPECT_EQ(found, right) << "rank " << rank;
    }
  });
}

}  // namespace
}  // namespace ndtrace
