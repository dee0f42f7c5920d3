#include <iostream>

#include "tests/sim/random.h"
#include "tests/support/simulated.h"

namespace ndtrace {
namespace {

using ::testing::HasSubstr;

TEST(Inference, FindsTheMeshStepsAndMicrobatchesOfRandomLayouts) {
  constexpr int kLayouts = 240;
  int full = 0;
  int counted = 0;
  for (const uint64_t seed : Seeds(0, kLayouts)) {
    const sim::Config config = RandomJob(seed, 32);
    ASSERT_OK_AND_ASSIGN(const Simulated simulated, Simulate(config));
    const Timeline& timeline = simulated.timeline;
    const bool is_full = CheckMesh(simulated);
    if (!is_full)
      std::cout << timeline.mesh.ToString() << " for seed " << seed << ", " << config.layout.ToString() << "\n";
    full += is_full;
    SCOPED_TRACE(::testing::Message() << "seed " << seed << ", " << config.layout.ToString());
    // Hosts that never wait for their GPUs may be steps apart, and the recording cuts each somewhere else.
    if (config.layout.logs_loss || config.layout.barrier || config.record_from == 0) {
      EXPECT_EQ(timeline.steps.size(), simulated.job.WholeSteps().size());
    } else {
      EXPECT_GE(timeline.steps.size(), simulated.job.WholeSteps().size());
    }
    if (timeline.microbatches == 0) continue;
    ++counted;
    EXPECT_EQ(timeline.microbatches, config.layout.microbatches);
    EXPECT_EQ(timeline.chunks, config.layout.chunks);
  }
  std::cout << "Of " << kLayouts << " simulated layouts, " << full << " meshes were inferred in full and " << counted
            << " had their microbatches counted\n";
  EXPECT_GE(full, kLayouts * 0.95);
  EXPECT_GE(counted, kLayouts * 0.95);
}

TEST(Inference, IsNeverWrongWithRanksMissing) {
  constexpr int kLayouts = 120;
  int full = 0;
  for (const uint64_t seed : Seeds(1'000, kLayouts)) {
    sim::Config config = RandomJob(seed, 24);
    sim::Random random({seed});
    const int kept = random.Below(config.layout.world_size());
    const double share = random.Pick({0.1, 0.1, 0.5, 1.0});
    for (int rank = 0; rank < config.layout.world_size(); ++rank) {
      if (rank != kept && random.Chance(share)) config.missing_ranks.push_back(rank);
    }
    ASSERT_OK_AND_ASSIGN(const Simulated simulated, Simulate(config));
    SCOPED_TRACE(::testing::Message() << "seed " << seed << ", " << config.missing_ranks.size() << " missing");
    EXPECT_THAT(simulated.timeline.missing_ranks, ::testing::ElementsAreArray(config.missing_ranks));
    full += CheckMesh(simulated);
    if (simulated.timeline.microbatches != 0) {
      EXPECT_EQ(simulated.timeline.microbatches, config.layout.microbatches) << config.layout.ToString();
    }
  }
  std::cout << "Of " << kLayouts << " simulated layouts with ranks missing, " << full << " were inferred in full\n";
  EXPECT_GE(full, kLayouts / 2);
}

TEST(Inference, IsNeverWrongFromLessThanAStep) {
  for (const uint64_t seed : Seeds(2'000, 100)) {
    sim::Random random({seed});
    const double from = random.Uniform(1, 2);
    const sim::Config config{.layout = sim::RandomLayout(seed, 16),
                             .seed = seed,
                             .steps = 3,
                             .record_from = from,
                             .record_to = from + random.Uniform(0.2, 0.9)};
    ASSERT_OK_AND_ASSIGN(const Simulated simulated, Simulate(config));
    CheckMesh(simulated);
    EXPECT_TRUE(simulated.timeline.steps.size() <= 1 || simulated.timeline.step_source == "period") << seed;
  }
}

TEST(Inference, ShowsItsEvidence) {
  ASSERT_OK_AND_ASSIGN(const Simulated simulated, Simulate({.layout = k3dLayout}));
  EXPECT_EQ(simulated.timeline.mesh.ToString(), "pp=2,dp=2,tp=2");
  EXPECT_EQ(simulated.timeline.mesh.source, "inferred");
  for (const char* axis : {"pp", "dp", "tp"}) {
    EXPECT_THAT(simulated.timeline.mesh.evidence, ::testing::Contains(HasSubstr(axis)));
  }
}

TEST(Inference, LeavesTheMeshUnknownWithoutThePlugin) {
  ASSERT_OK_AND_ASSIGN(const Simulated simulated, Simulate({.layout = k3dLayout, .plugin = false}));
  EXPECT_FALSE(CheckMesh(simulated));
}

TEST(DeclaredMesh, IsHonouredWhereItIsTrue) {
  for (const uint64_t seed : Seeds(3'000, 60)) {
    sim::Config config = RandomJob(seed, 16);
    config.plugin = seed % 3 != 0;
    SCOPED_TRACE(::testing::Message() << "seed " << seed << ", " << config.layout.ToString());
    ASSERT_OK_AND_ASSIGN(const Simulated simulated, Simulate(config, {.mesh = config.layout.Mesh()}));
    const Mesh& mesh = simulated.timeline.mesh;
    EXPECT_EQ(mesh.source, "declared");
    for (const Axis axis : {kPp, kDp, kCp, kTp}) {
      for (int rank = 0; rank < config.layout.world_size(); ++rank) {
        ASSERT_EQ(mesh.Coordinate(GlobalRank{rank}, axis), simulated.job.Coordinate(rank, axis));
      }
    }
  }
}

TEST(DeclaredMesh, IsRefusedWhereItContradictsTheJob) {
  for (const char* mesh : {"pp=2,dp=2", "pp=2,dp=2,tp=4", "dp=2,pp=2,tp=2", "tp=2,dp=2,pp=2", "pp=4,tp=2", "dp=4,tp=2",
                           "pp=2,tp=4", "dp=8"}) {
    const absl::Status status = Simulate({.layout = k3dLayout, .steps = 3}, {.mesh = mesh}).status();
    EXPECT_TRUE(absl::IsInvalidArgument(status)) << mesh << ": " << status;
    EXPECT_THAT(std::string(status.message()), HasSubstr("mesh"));
  }
}

// Traffic that merely looks otherwise must not keep a user from correcting the inference.
TEST(DeclaredMesh, GetsAWarningWhereItIsPossibleButUnlikely) {
  ASSERT_OK_AND_ASSIGN(const Simulated simulated, Simulate({.layout = k3dLayout, .steps = 3}, {.mesh = "pp=2,dp=4"}));
  EXPECT_EQ(simulated.timeline.mesh.size(kDp), 4);
  EXPECT_THAT(simulated.timeline.warnings, ::testing::Contains(HasSubstr("pp=2,dp=2,tp=2")));
}

}  // namespace
}  // namespace ndtrace
