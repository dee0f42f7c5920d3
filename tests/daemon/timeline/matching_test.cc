#include <map>

#include "tests/support/simulated.h"

namespace ndtrace {
namespace {

TEST(Matching, SplitsWaitFromTransferAsSimulated) {
  for (const uint64_t seed : Seeds(4'000, 40)) {
    sim::Config config = RandomJob(seed, 12);
    config.fault = sim::RandomFault(config.layout, seed);
    ASSERT_OK_AND_ASSIGN(const Simulated simulated, Simulate(config));
    const std::vector<int> whole = simulated.job.WholeSteps();
    int checked = 0;
    simulated.ForEachSpan(
        [&](const RankTimeline& rank, size_t span, const sim::Instruction& truth, const sim::Timing& timing) {
          if (!truth.communicates() || std::ranges::count(whole, truth.step) == 0) return;
          ++checked;
          ASSERT_TRUE(rank.labels[span].matched);
          // In an all-to-all each rank also sends to itself.
          const int unmatched = truth.function == pb::FUNCTION_ALL_TO_ALL ? 2 : 0;
          ASSERT_EQ(std::ranges::count(rank.MatchesOf(span), Match::kWhole, &Match::state),
                    rank.MatchesOf(span).size() - unmatched);
          // A rank needs only the root of a broadcast, and no record shows whether a send was buffered.
          const bool may_be_buffered = truth.kind == sim::Instruction::kTransfers && truth.bytes <= (4 << 20);
          if (truth.function == pb::FUNCTION_BROADCAST) {
            EXPECT_LE(rank.labels[span].wait_ns, timing.end_ns - timing.start_ns);
          } else if (may_be_buffered) {
            EXPECT_GE(rank.labels[span].wait_ns, timing.wait_ns);
            EXPECT_LE(rank.labels[span].wait_ns, timing.end_ns - timing.start_ns);
          } else {
            EXPECT_EQ(rank.labels[span].wait_ns, timing.wait_ns);
          }
        });
    ASSERT_TRUE(checked > 0 || whole.empty());
    EXPECT_EQ(simulated.timeline.impossible_operations, 0);
  }
}

TEST(Matching, JoinsOnlyTheRecordsOfOneOperationWhenBegunMidRun) {
  ASSERT_OK_AND_ASSIGN(const Simulated simulated,
                       Simulate({.layout = k3dLayout, .record_from = 1.4, .record_to = 3.6}));
  std::map<uint64_t, std::vector<int64_t>> ends_ns;
  simulated.ForEachSpan(
      [&](const RankTimeline& rank, size_t span, const sim::Instruction& truth, const sim::Timing& timing) {
        if (truth.kind != sim::Instruction::kCollective || rank.MatchesOf(span)[0].state != Match::kWhole) return;
        ends_ns[rank.MatchesOf(span)[0].id].push_back(timing.end_ns);
      });
  EXPECT_GT(ends_ns.size(), 200);
  for (const auto& [id, ends] : ends_ns) {
    EXPECT_GE(ends.size(), 2);
    EXPECT_LE(std::ranges::max(ends) - std::ranges::min(ends), 3 * kMicrosecond);
  }
}

TEST(Matching, GivesALowerBoundWhereRanksAreMissing) {
  const sim::Config config{.layout = {.dp = 4}, .fault = {sim::Fault::kSlowGpu, 2, 0.5}, .missing_ranks = {2}};
  ASSERT_OK_AND_ASSIGN(const Simulated simulated, Simulate(config));
  int operations = 0;
  simulated.ForEachSpan(
      [&](const RankTimeline& rank, size_t span, const sim::Instruction& truth, const sim::Timing& timing) {
        if (truth.function != pb::FUNCTION_ALL_REDUCE) return;
        ++operations;
        EXPECT_EQ(rank.MatchesOf(span)[0].state, Match::kPartial);
        EXPECT_LE(rank.labels[span].wait_ns, timing.wait_ns);
        EXPECT_FALSE(simulated.timeline.BandwidthOf(rank, span).has_value());
      });
  EXPECT_GT(operations, 0);
}

TEST(Matching, NamesTheLastArriverAndLeavesItsDelayOutOfTheBandwidth) {
  const sim::Config config{.layout = {.dp = 4, .overlap = false}, .fault = {sim::Fault::kSlowGpu, 2, 0.5}, .noise = 0};
  ASSERT_OK_AND_ASSIGN(const Simulated simulated, Simulate(config));
  int operations = 0;
  simulated.ForEachSpan([&](const RankTimeline& rank, size_t span, const sim::Instruction& truth, const sim::Timing&) {
    if (truth.phase != Phase::kGradsAllReduce) return;
    ++operations;
    EXPECT_EQ(rank.MatchesOf(span)[0].waited_for, 2);
    const Bandwidth bandwidth = simulated.timeline.BandwidthOf(rank, span).value_or(Bandwidth{});
    EXPECT_NEAR(bandwidth.bus, 200e9, 4e9);
    EXPECT_NEAR(bandwidth.bus / bandwidth.algorithm, 1.5, 1e-9);
  });
  EXPECT_EQ(operations, 4 * config.steps);
}

}  // namespace
}  // namespace ndtrace
