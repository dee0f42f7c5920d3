// A long recording is read a stretch at a time, which must not show in its report.

#include <cmath>

#include "daemon/analysis/report.h"
#include "tests/support/simulated.h"

namespace ndtrace {
namespace {

void RewriteDigests(const Timeline& timeline, size_t spans_per_block) {
  for (const Rank& rank : timeline.ranks) {
    ASSERT_OK_AND_ASSIGN(Digest digest, rank.digest.ReadRows());
    digest.head = rank.head();
    // As a job's range around an epoch would.
    const auto name = static_cast<uint32_t>(digest.range_names.size());
    if (std::ranges::count(digest.range_names, "epoch") == 0) {
      digest.range_names.emplace_back("epoch");
      digest.ranges.insert(digest.ranges.begin(), DigestRange{{1, digest.head.last_end_ns(), 0, name}});
    }
    ASSERT_OK(WriteDigestFile(rank.files.digest, std::span(&digest, 1), spans_per_block));
  }
}

std::vector<int64_t> FiguresOf(const Timeline& timeline, const Report& report) {
  std::vector<int64_t> figures = {static_cast<int64_t>(timeline.matched_operations), timeline.microbatches};
  for (const JobStep& step : timeline.steps) figures.insert(figures.end(), {step.start_ns, step.end_ns});
  for (const RankProfile& rank : report.ranks) {
    for (const PhaseTotal& phase : rank.phases) figures.insert(figures.end(), {phase.total_ns, phase.wait_ns});
    figures.push_back(std::llround(rank.time.total()));
  }
  for (const auto& [name, range] : report.ranges) {
    figures.insert(figures.end(),
                   {static_cast<int64_t>(range.count), range.host_ns, range.gpu_span_ns, range.gpu_busy_ns});
  }
  figures.push_back(std::llround(report.what_if.ideal_ns));
  return figures;
}

TEST(Stretches, GiveTheReportOfTheWhole) {
  for (const uint64_t seed : Seeds(1, 40)) {
    sim::Config config{.layout = sim::RandomLayout(seed, 4), .seed = seed, .steps = 30, .ranges = seed % 3 == 0};
    config.layout.named_optimizer = seed % 4 != 1;
    if (seed % 2 == 1) config.record_from = 0.4, config.record_to = 28.7;
    SCOPED_TRACE(::testing::Message() << "seed " << seed << ", " << config.layout.ToString());
    ASSERT_OK_AND_ASSIGN(const Simulated simulated, Simulate(config));
    RewriteDigests(simulated.timeline, size_t{1} << 15);
    ASSERT_OK_AND_ASSIGN(const Timeline whole, Timeline::Open(simulated.folder->path(), {}));
    ASSERT_OK_AND_ASSIGN(const Report expected, Analyse(whole));
    ASSERT_TRUE(expected.ranges.contains("epoch"));

    RewriteDigests(whole, 8 + seed % 50);
    ASSERT_OK_AND_ASSIGN(const Timeline cut, Timeline::Open(simulated.folder->path(), {.stretch_spans = 16}));
    ASSERT_OK_AND_ASSIGN(const Report report, Analyse(cut));
    int stretches = 0;
    ASSERT_OK(cut.ForEachStretch(0, [&](const RankTimeline& /*stretch*/) { ++stretches; }));
    EXPECT_TRUE(stretches > 1 || cut.steps.empty());
    EXPECT_EQ(cut.step_source, whole.step_source);
    EXPECT_EQ(cut.steps.size(), whole.steps.size());
    EXPECT_EQ(cut.mesh.ToString(), whole.mesh.ToString());
    EXPECT_THAT(FiguresOf(cut, report), ::testing::ElementsAreArray(FiguresOf(whole, expected)));
  }
}

TEST(Stretches, StepsThatGoByPeriodAreFoundWithoutHoldingAllSpans) {
  for (const uint64_t seed : Seeds(1, 12)) {
    sim::Config config{.layout = sim::RandomLayout(seed, 4), .seed = seed, .steps = 60};
    config.layout.named_optimizer = false;
    SCOPED_TRACE(::testing::Message() << "seed " << seed << ", " << config.layout.ToString());
    ASSERT_OK_AND_ASSIGN(const Simulated simulated, Simulate(config));
    const Timeline& whole = simulated.timeline;
    ASSERT_EQ(whole.step_source, "period");
    RewriteDigests(whole, 16);
    const TimelineOptions bounded = {.stretch_spans = 16, .most_stretch_spans = whole.ranks[0].head().spans() / 5};
    ASSERT_OK_AND_ASSIGN(const Timeline cut, Timeline::Open(simulated.folder->path(), bounded));
    EXPECT_EQ(cut.matched_operations, whole.matched_operations);
    EXPECT_EQ(cut.mesh.ToString(), whole.mesh.ToString());
    ASSERT_EQ(cut.steps.size(), whole.steps.size());
    for (size_t step = 0; step < cut.steps.size(); ++step) ASSERT_EQ(cut.steps[step].end_ns, whole.steps[step].end_ns);
  }
}

}  // namespace
}  // namespace ndtrace
