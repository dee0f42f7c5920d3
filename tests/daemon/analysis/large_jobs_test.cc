// A large job is read from its hosts' summaries, and only some of it is replayed. Small jobs stand in for large ones.

#include "base/text.h"
#include "daemon/analysis/report.h"
#include "daemon/timeline/summary_writer.h"
#include "tests/sim/copies.h"
#include "tests/support/simulated.h"

namespace ndtrace {
namespace {

using ::testing::ElementsAre;

const TimelineOptions kLarge = {.most_ranks_in_full = 8};

// Each host has one tensor-parallel group.
sim::Config JobWithTensorHosts(uint64_t seed) {
  sim::Config config{
      .layout = {.pp = 1 + static_cast<int>(seed % 2), .dp = 6, .tp = 2, .microbatches = 4, .layers = 10},
      .seed = seed,
      .steps = 8,
      .ranges = seed % 5 == 0,
      .ranks_per_host = 2};
  config.layout.sequence_parallel = seed % 3 == 0;
  config.layout.named_optimizer = seed % 7 != 0;
  if (seed % 4 != 0) config.fault = sim::RandomFault(config.layout, seed);
  if (seed % 6 == 1) config.interludes.evaluation_period = 3;
  return config;
}

absl::StatusOr<Timeline> Summarised(const Simulated& simulated) {
  for (const Part& part : simulated.timeline.capture.parts) NDT_RETURN_IF_ERROR(WriteSummaries(part.folder, kLarge));
  return Timeline::Open(simulated.folder->path(), kLarge);
}

std::vector<std::string> NamesOf(const std::vector<Finding>& findings) {
  std::vector<std::string> names;
  names.reserve(findings.size());
  for (const Finding& finding : findings)
    names.push_back(std::string(finding.kind) + " " + FormatNumberList(finding.ranks.global));
  std::ranges::sort(names);
  return names;
}

void ExpectSameCosts(const RankProfile& actual, const RankProfile& expected) {
  for (size_t step = 0; step < expected.steps.size(); ++step) {
    const Breakdown &own = actual.steps[step].time, &whole = expected.steps[step].time;
    for (const auto cost : {&Breakdown::compute, &Breakdown::bubble, &Breakdown::idle_host, &Breakdown::copy})
      ASSERT_NEAR(own.*cost, whole.*cost, 100);
    ASSERT_NEAR(own.all_wait(), whole.all_wait(), 100);
    ASSERT_NEAR(own.all_transfer(), whole.all_transfer(), 100);
  }
  for (int phase = 0; phase < kPhaseCount; ++phase) {
    ASSERT_EQ(actual.phases[phase].count, expected.phases[phase].count) << phase;
    ASSERT_EQ(actual.phases[phase].wait_ns, expected.phases[phase].wait_ns) << phase;
  }
}

TEST(LargeJobs, SummariesGiveTheReportOfTheWhole) {
  int summarised = 0;
  for (const uint64_t seed : Seeds(1, 14)) {
    const sim::Config config = JobWithTensorHosts(seed);
    SCOPED_TRACE(::testing::Message() << "seed " << seed << ", " << sim::kFaultNames[config.fault.kind]);
    ASSERT_OK_AND_ASSIGN(const Simulated simulated, Simulate(config));
    ASSERT_OK_AND_ASSIGN(const Timeline timeline, Summarised(simulated));
    ASSERT_OK_AND_ASSIGN(const Timeline whole, Timeline::Open(simulated.folder->path(), {}));
    summarised += timeline.ranks.front().digest.summary != nullptr;
    ASSERT_OK_AND_ASSIGN(const Report expected, Analyse(whole));
    ASSERT_OK_AND_ASSIGN(const Report report, Analyse(timeline));

    EXPECT_EQ(timeline.mesh.ToString(), whole.mesh.ToString());
    EXPECT_EQ(timeline.microbatches, whole.microbatches);
    EXPECT_EQ(timeline.matched_operations, whole.matched_operations);
    EXPECT_EQ(timeline.interludes.size(), whole.interludes.size());
    ASSERT_EQ(report.steady.steps, expected.steady.steps);
    for (size_t index = 0; index < whole.ranks.size(); ++index)
      ExpectSameCosts(report.ranks[index], expected.ranks[index]);
    ASSERT_EQ(NamesOf(report.findings), NamesOf(expected.findings));
    EXPECT_LT(report.what_if.ranks, timeline.ranks.size());
    EXPECT_NEAR(report.what_if.replayed_ns, expected.what_if.replayed_ns, 0.02 * expected.what_if.replayed_ns);
    if (!report.findings.empty() && !report.findings[0].ranks.global.empty()) {
      EXPECT_NEAR(report.findings[0].saving, expected.findings[0].saving, 0.04);
    }
  }
  EXPECT_GE(summarised, 12);
}

TEST(LargeJobs, ARankReadInFullHasAllItsMatches) {
  ASSERT_OK_AND_ASSIGN(const Simulated simulated, Simulate(JobWithTensorHosts(3)));
  ASSERT_OK_AND_ASSIGN(const Timeline timeline, Summarised(simulated));
  ASSERT_NE(timeline.ranks[5].digest.summary, nullptr);
  const auto waits = [](const Timeline& each) {
    std::vector<std::pair<int, int64_t>> all;
    const RankTimeline rank = each.Load(5).value();
    for (const SpanLabel& label : rank.labels) all.emplace_back(label.waited_for, label.wait_ns);
    return all;
  };
  EXPECT_EQ(waits(timeline), waits(Timeline::Open(simulated.folder->path(), {}).value()));
}

TEST(LargeJobs, ARankReadFromAStepOnHasTheSameSpansInThoseSteps) {
  sim::Config config = JobWithTensorHosts(5);
  config.steps = 20;
  ASSERT_OK_AND_ASSIGN(const Simulated simulated, Simulate(config));
  ASSERT_OK_AND_ASSIGN(const Timeline timeline, Summarised(simulated));
  ASSERT_GT(timeline.ranks[5].digest.blocks, 2);
  const auto spans_from = [&](int first, std::optional<int> skip_to) {
    std::vector<std::tuple<int, int64_t, Phase, int64_t>> all;
    const auto add = [&](const RankTimeline& rank) {
      for (size_t i = 0; i < rank.labels.size(); ++i) {
        const SpanLabel& label = rank.labels[i];
        if (label.step >= first)
          all.emplace_back(label.step, rank.digest.spans[i].start_ns, label.phase, label.wait_ns);
      }
    };
    EXPECT_TRUE(timeline.ForEachStretch(5, add, skip_to).ok());
    return all;
  };
  for (int step = 0; step < timeline.steps.size(); ++step) ASSERT_EQ(spans_from(0, step), spans_from(step, {})) << step;
}

TEST(LargeJobs, AHostWithOneSummaryLackingIsReadInFull) {
  ASSERT_OK_AND_ASSIGN(const Simulated simulated, Simulate(JobWithTensorHosts(3)));
  ASSERT_OK(Summarised(simulated).status());
  ASSERT_OK(ReplaceSummaries(simulated.timeline.ranks[2].files.digest, {}));
  ASSERT_OK_AND_ASSIGN(const Timeline timeline, Timeline::Open(simulated.folder->path(), kLarge));
  EXPECT_EQ(timeline.ranks[3].digest.summary, nullptr);
  EXPECT_NE(timeline.ranks[4].digest.summary, nullptr);
  EXPECT_EQ(timeline.matched_operations, simulated.timeline.matched_operations);
}

TEST(LargeJobs, TheCulpritIsNamedAmongCopies) {
  const sim::Config config{.layout = {.pp = 2, .dp = 40, .tp = 2},
                           .fault = {sim::Fault::kSlowGpu, 123, 0.2},
                           .ranks_per_host = 2,
                           .clock_offset_ns = kMillisecond};
  const TempFolder folder;
  ASSERT_OK(sim::WriteWithCopies(config, 4, folder.path()));
  ASSERT_OK_AND_ASSIGN(const Timeline timeline, Timeline::Open(folder.path(), kLarge));
  ASSERT_OK_AND_ASSIGN(const Report report, Analyse(timeline));
  EXPECT_EQ(timeline.mesh.ToString(), "pp=2,dp=40,tp=2");
  EXPECT_THAT(NamesOf(report.findings), ElementsAre("slow_gpu 123"));
}

TEST(LargeJobs, AReceiveWaitsForItsSendWhateverTheClocksSay) {
  sim::Config config{.layout = {.pp = 4, .dp = 2, .microbatches = 8}, .ranks_per_host = 2};
  config.clock_offset_ns = kMillisecond;
  ASSERT_OK_AND_ASSIGN(const Simulated simulated, Simulate(config, {.correct_clocks = false}));
  ASSERT_GT(simulated.timeline.impossible_operations, 0);
  ASSERT_OK_AND_ASSIGN(const Report report, Analyse(simulated.timeline));
  EXPECT_GT(report.what_if.replayed_ns, 0.99 * report.what_if.measured_ns);
}

}  // namespace
}  // namespace ndtrace
