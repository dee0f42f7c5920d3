#include "daemon/clock/clock_graph.h"
#include "daemon/store/capture.h"
#include "daemon/timeline/timeline.h"
#include "tests/sim/recording.h"
#include "tests/support/test_util.h"

namespace ndtrace {
namespace {

using ManifestEdit = std::function<void(pb::Manifest&, int host)>;

absl::StatusOr<Timeline> TimelineOf(const sim::Job& job, const ManifestEdit& edit,
                                    const TimelineOptions& options = {}) {
  const TempFolder folder;
  NDT_RETURN_IF_ERROR(sim::WriteCapture(job, folder.path()));
  NDT_ASSIGN_OR_RETURN(Capture capture, OpenCapture(folder.path()));
  for (size_t host = 0; edit && host < capture.parts.size(); ++host) edit(capture.parts[host].manifest, host);
  return Timeline::Build(std::move(capture), options);
}

// Over all ranks, at some of their kernels. Also checks that the truth is inside each bound.
int64_t WorstClockError(const sim::Job& job, const Timeline& timeline) {
  int64_t worst_ns = 0;
  for (const Rank& rank : timeline.ranks) {
    int64_t own_ns = 0;
    for (const sim::Timing& timing : job.timings(rank.rank)) {
      if (timing.start_ns == timing.end_ns) continue;
      const int64_t mapped_ns = timeline.ClockOf(rank).to_job(job.OnClock(rank.rank, timing.start_ns));
      own_ns = std::max(own_ns, std::abs(mapped_ns - job.OnClock(0, timing.start_ns)));
    }
    EXPECT_LE(own_ns, timeline.ClockOf(rank).bound_ns.value_or(-1)) << "rank " << rank.rank;
    worst_ns = std::max(worst_ns, own_ns);
  }
  return worst_ns;
}

sim::Config DriftingJob(const sim::Layout& layout) {
  return {.layout = layout, .ranks_per_host = 1, .clock_offset_ns = 5 * kSecond, .clock_drift_ppm = 50};
}

TEST(ClocksFromOperations, TheTruthIsInsideTheBound) {
  for (uint64_t seed = 1; seed <= 30; ++seed) {
    sim::Config config = DriftingJob(sim::RandomLayout(seed, 16));
    config.seed = seed;
    config.ranks_per_host = 1 << seed % 3;
    config.fault = sim::RandomFault(config.layout, seed);
    SCOPED_TRACE(config.layout.ToString());
    ASSERT_OK_AND_ASSIGN(const sim::Job job, sim::Job::Run(config));
    ASSERT_OK_AND_ASSIGN(const Timeline timeline, TimelineOf(job, nullptr));
    // Stages may be tied by transfers alone, which place a clock only to within the time that they take.
    EXPECT_LT(WorstClockError(job, timeline), config.layout.pp == 1 ? 20 * kMicrosecond : 2 * kMillisecond) << seed;
    EXPECT_EQ(timeline.impossible_operations, 0);
  }
}

TEST(ClocksFromOperations, RightClocksStayAsTheyAre) {
  for (uint64_t seed = 31; seed <= 50; ++seed) {
    const sim::Layout layout = sim::RandomLayout(seed, 16);
    ASSERT_OK_AND_ASSIGN(const sim::Job job,
                         sim::Job::Run({.layout = layout, .fault = sim::RandomFault(layout, seed), .seed = seed}));
    ASSERT_OK_AND_ASSIGN(const Timeline timeline,
                         TimelineOf(job, [](pb::Manifest& part, int) { part.clear_clock_id(); }));
    EXPECT_EQ(WorstClockError(job, timeline), 0) << layout.ToString();
  }
}

TEST(ClocksFromOperations, FollowDriftOverALongCapture) {
  sim::Config config = DriftingJob({.dp = 4, .layer_ns = 100 * kMillisecond});
  config.steps = 200;
  ASSERT_OK_AND_ASSIGN(const sim::Job job, sim::Job::Run(config));
  ASSERT_OK_AND_ASSIGN(const Timeline timeline, TimelineOf(job, nullptr));
  EXPECT_LT(WorstClockError(job, timeline), 20 * kMicrosecond);
  for (const Rank& rank : timeline.ranks) {
    EXPECT_NEAR(timeline.ClockOf(rank).middle_offset_ns, job.ClockOffsetNs(rank.rank), 50 * kMicrosecond);
  }
  ASSERT_OK_AND_ASSIGN(const Timeline raw, TimelineOf(job, nullptr, {.correct_clocks = false}));
  EXPECT_GT(raw.impossible_operations, 0);
}

// Each host probes the last one until `until_ns`, and the one that is `blocked` gets no answer.
ManifestEdit WithProbes(const sim::Job& job, int64_t until_ns, int blocked = -1) {
  return [&job, until_ns, blocked](pb::Manifest& part, int host) {
    const int reference = job.world_size() - 1;
    part.set_clock_id(std::to_string(host));
    if (host == reference) return;
    part.mutable_probes()->set_reference(std::to_string(reference));
    for (int64_t ns = job.record_from_ns() - kSecond; ns < until_ns && host != blocked; ns += 100 * kMillisecond) {
      pb::ClockExchange& exchange = *part.mutable_probes()->add_exchanges();
      exchange.set_sent_ns(job.OnClock(host, ns));
      exchange.set_elapsed_ns(4000);
      exchange.set_most_ns(job.OnClock(reference, ns + 2000) - job.OnClock(host, ns));
      exchange.set_least_ns(job.OnClock(reference, ns + 2000) - job.OnClock(host, ns + 4000));
    }
  };
}

TEST(ClocksFromProbes, LeadToTheLowestRankAndOperationsStandInWhereBlocked) {
  ASSERT_OK_AND_ASSIGN(const sim::Job job, sim::Job::Run(DriftingJob({.dp = 4})));
  ASSERT_OK_AND_ASSIGN(const Timeline timeline, TimelineOf(job, WithProbes(job, job.record_to_ns() + kSecond, 2)));
  EXPECT_LT(WorstClockError(job, timeline), 20 * kMicrosecond);
  EXPECT_EQ(timeline.clocks[1].source, "probes");
  EXPECT_EQ(timeline.clocks[2].source, "operations");
  EXPECT_EQ(timeline.clocks[3].source, "probes");
  EXPECT_THAT(timeline.warnings, testing::Contains(testing::HasSubstr("probe from the host of rank 2 was answered")));
}

TEST(ClocksFromProbes, OperationsTakeOverFromADeadReference) {
  sim::Config config = DriftingJob({.dp = 4, .layer_ns = 100 * kMillisecond});
  config.steps = 300;
  ASSERT_OK_AND_ASSIGN(const sim::Job job, sim::Job::Run(config));
  ASSERT_OK_AND_ASSIGN(const Timeline timeline, TimelineOf(job, WithProbes(job, job.record_from_ns())));
  EXPECT_LT(WorstClockError(job, timeline), 200 * kMicrosecond);
  EXPECT_EQ(timeline.clocks[1].source, "operations");
}

// Evidence that the offset from one clock to the other is within a microsecond of `offset_ns`.
ClockLink LinkAt(int from, int to, int64_t offset_ns) {
  ClockLink link{from, to};
  for (int64_t ns = 0; ns <= kSecond; ns += 100 * kMillisecond) {
    link.evidence.at_most.push_back({ns, offset_ns + kMicrosecond});
    link.evidence.at_least.push_back({ns, offset_ns - kMicrosecond});
  }
  return link;
}

std::vector<Correction> Corrected(size_t count, const std::vector<ClockLink>& links) {
  std::vector<GraphClock> clocks(count, {{0, kSecond}});
  clocks[0].bound_ns = 0;
  return CorrectClocks(clocks, links);
}

TEST(ClockGraph, IslandsAndOneWayLinksHaveNoBound) {
  ClockLink one_way = LinkAt(1, 0, 0);
  one_way.evidence.at_least.clear();
  const std::vector<Correction> found = Corrected(4, {one_way, LinkAt(3, 2, kMillisecond)});
  for (int clock = 1; clock < 4; ++clock) EXPECT_EQ(found[clock].outcome, Correction::kUnconnected);
  EXPECT_EQ(found[3].map.OffsetAt(0) - found[2].map.OffsetAt(0), kMillisecond);
}

TEST(ClockGraph, ContradictionsGiveNoBoundAndMoveNothing) {
  ClockLink jumps = LinkAt(4, 0, 0);
  jumps.evidence.at_least.back().offset_ns = 50 * kMillisecond;
  const std::vector<Correction> found = Corrected(
      6, {LinkAt(1, 0, kMillisecond), LinkAt(2, 0, 0), LinkAt(2, 1, 0), LinkAt(3, 1, 0), jumps, LinkAt(5, 0, 0)});
  for (int clock = 1; clock < 5; ++clock) {
    EXPECT_EQ(found[clock].outcome, Correction::kContradicted) << clock;
    EXPECT_EQ(found[clock].map.OffsetAt(0), 0);
  }
  EXPECT_EQ(found[5].outcome, Correction::kBounded);
}

TEST(ClockGraph, FollowsAChainOfThousands) {
  constexpr int kClocks = 2000;
  std::vector<ClockLink> links;
  for (int clock = 1; clock < kClocks; ++clock) links.push_back(LinkAt(clock - 1, clock, -10 * kMicrosecond));
  const Correction last = Corrected(kClocks, links).back();
  EXPECT_EQ(last.outcome, Correction::kBounded);
  EXPECT_NEAR(last.map.OffsetAt(kSecond / 2), (kClocks - 1) * 10 * kMicrosecond, kMicrosecond);
}

}  // namespace
}  // namespace ndtrace
