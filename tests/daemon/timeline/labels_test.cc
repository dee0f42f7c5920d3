#include <map>

#include "tests/support/simulated.h"

namespace ndtrace {
namespace {

bool IsPass(Phase phase) { return phase == Phase::kForward || phase == Phase::kBackward; }

// The work of forward and backward passes, in whole steps, has its phase and microbatch.
void CheckPasses(const Simulated& simulated, std::optional<Source> source = std::nullopt) {
  int checked = 0;
  simulated.ForEachSpan([&](const RankTimeline& rank, size_t span, const sim::Instruction& truth, const sim::Timing&) {
    const SpanLabel& label = rank.labels[span];
    if (truth.communicates() || label.step < 0 || rank.digest.spans[span].kernels == 0) return;
    if (rank.digest.spans[span].kind == Span::kOptimizer) {
      EXPECT_EQ(label.phase, Phase::kOptimizer);
    }
    if (!IsPass(truth.phase)) return;
    ++checked;
    EXPECT_EQ(PhaseName(label.phase), PhaseName(truth.phase));
    if (source) {
      EXPECT_EQ(label.source, source);
    }
    if (simulated.timeline.microbatches != 0) {
      EXPECT_EQ(label.microbatch, truth.microbatch);
    }
  });
  EXPECT_TRUE(checked > 0 || ::testing::Test::HasFailure());
}

TEST(Labels, NameEachSpanAsTheJobMeantIt) {
  for (const uint64_t seed : Seeds(6'000, 80)) {
    ASSERT_OK_AND_ASSIGN(const Simulated simulated, Simulate(RandomJob(seed, 12)));
    CheckPasses(simulated);
    const Mesh& mesh = simulated.timeline.mesh;
    simulated.ForEachSpan(
        [&](const RankTimeline& rank, size_t span, const sim::Instruction& truth, const sim::Timing&) {
          const SpanLabel& label = rank.labels[span];
          if (!truth.communicates() || label.step < 0 || (truth.axis != kNoAxis && !mesh.known(truth.axis))) return;
          // Two interleaved stages send activations and gradients to the same peer.
          const bool either_way = IsPipelinePhase(truth.phase) && mesh.size(kPp) == 2 && simulated.timeline.chunks > 1;
          EXPECT_EQ(PhaseName(label.phase), PhaseName(either_way ? Phase::kForwardBackwardSendRecv : truth.phase));
          if (truth.axis != kNoAxis) {
            EXPECT_EQ(label.axis, truth.axis) << PhaseName(truth.phase);
          }
        });
  }
}

TEST(Labels, TellForwardFromBackwardWithoutThePlugin) {
  for (const uint64_t seed : Seeds(6'100, 30)) {
    sim::Config config = RandomJob(seed, 8);
    config.plugin = false;
    ASSERT_OK_AND_ASSIGN(const Simulated simulated, Simulate(config));
    CheckPasses(simulated);
    simulated.ForEachSpan(
        [&](const RankTimeline& rank, size_t span, const sim::Instruction& truth, const sim::Timing&) {
          if (!truth.communicates()) return;
          EXPECT_EQ(rank.labels[span].phase, Phase::kUnattributed);
          EXPECT_FALSE(rank.labels[span].matched);
        });
  }
}

TEST(Labels, NameBarriersAndNoOtherAllReduce) {
  sim::Config config{.layout = k3dLayout};
  config.layout.barrier = true;
  config.layout.sharding = sim::Sharding::kZero1;  // Its norm is a scalar on the barrier's communicator.
  ASSERT_OK_AND_ASSIGN(const Simulated simulated, Simulate(config));
  int barriers = 0;
  simulated.ForEachSpan([&](const RankTimeline& rank, size_t span, const sim::Instruction& truth, const sim::Timing&) {
    barriers += truth.phase == Phase::kBarrier;
    EXPECT_EQ(rank.labels[span].phase == Phase::kBarrier, truth.phase == Phase::kBarrier);
  });
  EXPECT_EQ(barriers, 8 * (config.steps + 1));
}

TEST(Labels, DoNotGuessAtPassesWithoutAnAutogradThread) {
  int labelled = 0;
  for (const uint64_t seed : Seeds(6'300, 40)) {
    sim::Config config{.layout = sim::RandomLayout(seed, 8), .seed = seed, .steps = 3};
    config.layout.autograd_thread = false;
    ASSERT_OK_AND_ASSIGN(const Simulated simulated, Simulate(config));
    EXPECT_EQ(simulated.timeline.steps.size(), config.steps);
    simulated.ForEachSpan(
        [&](const RankTimeline& rank, size_t span, const sim::Instruction& truth, const sim::Timing&) {
          if (!IsPass(rank.labels[span].phase) || !IsPass(truth.phase) || rank.digest.spans[span].kernels == 0) return;
          ++labelled;
          EXPECT_EQ(PhaseName(rank.labels[span].phase), PhaseName(truth.phase));
        });
  }
  EXPECT_GT(labelled, 0);
}

TEST(Labels, GiveNoMicrobatchToTheSetUp) {
  const sim::Layout layout = {.pp = 4, .microbatches = 4, .layers = 1, .kernels_per_layer = 2};
  ASSERT_OK_AND_ASSIGN(const Simulated simulated, Simulate({.layout = layout}));
  CheckPasses(simulated);
}

TEST(Ranges, OverrideInferenceAndCoverAutogradThreads) {
  for (const bool autograd_thread : {true, false}) {
    sim::Config config{.layout = k3dLayout, .ranges = true};
    config.layout.autograd_thread = autograd_thread;
    ASSERT_OK_AND_ASSIGN(const Simulated simulated, Simulate(config));
    CheckPasses(simulated, Source::kDeclared);
    EXPECT_EQ(simulated.timeline.microbatches, 4);

    ASSERT_OK_AND_ASSIGN(const RankTimeline rank, simulated.timeline.Load(0));
    int passes = 0;
    for (const ProjectedRange& range : rank.ranges) {
      if (rank.digest.range_names[rank.digest.ranges[range.range].name] != "backward") continue;
      ++passes;
      EXPECT_GT(range.busy_ns, 2 * config.layout.layers * config.layout.layer_ns);
      EXPECT_LE(range.busy_ns, range.end_ns - range.start_ns);
    }
    EXPECT_EQ(passes, 4 * config.steps);
  }
}

TEST(Ranges, AgreeWithInferredPassesWithinTwoPercent) {
  for (const uint64_t seed : Seeds(6'200, 20)) {
    sim::Config config = RandomJob(seed, 8);
    config.ranges = true;
    config.record_from = 0;
    config.record_to = config.steps;
    SCOPED_TRACE(::testing::Message() << "seed " << seed << ", " << config.layout.ToString());
    std::array<std::map<Phase, int64_t>, 2> totals_ns;
    for (const bool ignored : {false, true}) {
      ASSERT_OK_AND_ASSIGN(const Simulated simulated, Simulate(config, {.ignore_ranges = ignored}));
      ASSERT_OK_AND_ASSIGN(const RankTimeline rank, simulated.timeline.Load(0));
      for (const Pass& pass : rank.passes) {
        if (!IsPass(pass.phase) || pass.step < 1) continue;
        EXPECT_EQ(pass.source == Source::kDeclared, !ignored);
        totals_ns[ignored][pass.phase] += pass.end_ns - pass.start_ns;
      }
    }
    ASSERT_EQ(totals_ns[0].size(), 2);
    for (const auto& [phase, declared_ns] : totals_ns[0])
      EXPECT_NEAR(totals_ns[1][phase], declared_ns, 0.02 * declared_ns);
  }
}

}  // namespace
}  // namespace ndtrace
