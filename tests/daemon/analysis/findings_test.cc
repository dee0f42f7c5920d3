#include <iostream>

#include "absl/strings/str_cat.h"
#include "base/text.h"
#include "daemon/analysis/diff.h"
#include "daemon/analysis/report.h"
#include "daemon/output/sentences.h"
#include "tests/support/simulated.h"

namespace ndtrace {
namespace {

using ::testing::Contains;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

struct Reported {
  Simulated simulated;
  Report report;

  std::vector<std::string> verdict() const { return VerdictSentences(simulated.timeline, report); }
};

absl::StatusOr<Reported> ReportOn(const sim::Config& config) {
  NDT_ASSIGN_OR_RETURN(Simulated simulated, Simulate(config));
  NDT_ASSIGN_OR_RETURN(Report report, Analyse(simulated.timeline));
  return Reported{std::move(simulated), std::move(report)};
}

std::string Story(const Reported& reported) {
  const sim::Config& config = reported.simulated.job.config();
  std::string story = absl::StrCat("seed ", config.seed, ", ", config.layout.ToString(), ": ",
                                   std::string(sim::kFaultNames[config.fault.kind]), " of ", config.fault.size,
                                   " on rank ", config.fault.rank, ". Found:");
  for (const Finding& finding : reported.report.findings)
    absl::StrAppend(&story, " [", FindingSummary(reported.simulated.timeline, finding), "]");
  return story + "\n";
}

// Where a rank has one communicator that is slow, any of its members may have the slow link.
bool NamesTheFault(const Reported& reported) {
  if (reported.report.findings.empty()) return false;
  const Finding& first = reported.report.findings.front();
  const sim::Job& job = reported.simulated.job;
  if (first.kind != sim::kFaultNames[job.config().fault.kind]) return false;
  const std::vector<int> ranks(first.ranks.global.begin(), first.ranks.global.end());
  if (first.kind != "slow_link" || ranks.size() == 1) return ranks == job.Culprits();
  return std::ranges::binary_search(ranks, job.config().fault.rank) && ranks.size() < job.world_size();
}

sim::Config NoisyJob(uint64_t seed) {
  return {.layout = sim::RandomLayout(seed, 16), .seed = seed, .steps = 6, .warm_up_steps = static_cast<int>(seed % 2)};
}

TEST(Findings, TheFirstNamesThePlantedFault) {
  int wrong = 0;
  std::string stories;
  for (const uint64_t seed : Seeds(1, 500)) {
    sim::Config config = NoisyJob(seed);
    config.fault = sim::RandomFault(config.layout, seed);
    ASSERT_OK_AND_ASSIGN(const Reported reported, ReportOn(config));
    if (NamesTheFault(reported)) continue;
    ++wrong;
    absl::StrAppend(&stories, "costs ", sim::TrueSlowdown(reported.simulated.job).value_or(0), ", ", Story(reported));
  }
  std::cout << 500 - wrong << " of 500 simulated faults are named first\n" << stories;
  EXPECT_LE(wrong, 5);
}

TEST(Findings, HealthyJobsGetNone) {
  int blamed = 0;
  std::string stories;
  for (const uint64_t seed : Seeds(1001, 200)) {
    ASSERT_OK_AND_ASSIGN(const Reported reported, ReportOn(NoisyJob(seed)));
    EXPECT_LT(reported.report.what_if.error, 0.03) << Story(reported);
    if (reported.report.findings.empty()) continue;
    ++blamed;
    stories += Story(reported);
  }
  std::cout << blamed << " of 200 healthy simulated jobs get a finding\n" << stories;
  EXPECT_LE(blamed, 2);
}

TEST(Findings, TheSavingIsCloseToWhatTheFaultReallyCosts) {
  for (const sim::Fault fault : {sim::Fault{sim::Fault::kSlowGpu, 5, 1}, sim::Fault{sim::Fault::kSlowHost, 2, 0.5}}) {
    ASSERT_OK_AND_ASSIGN(const Reported reported, ReportOn({.layout = k3dLayout, .fault = fault}));
    ASSERT_OK_AND_ASSIGN(const double slowdown, sim::TrueSlowdown(reported.simulated.job));
    ASSERT_TRUE(NamesTheFault(reported)) << Story(reported);
    EXPECT_NEAR(reported.report.findings[0].saving, 1 - 1 / slowdown, 0.04) << Story(reported);
    EXPECT_EQ(reported.report.what_if.workers.front().which, fault.rank);
  }
}

TEST(Findings, DataThatWeighsOnAnotherReplicaInEachStepBlamesNoRank) {
  ASSERT_OK_AND_ASSIGN(const Reported reported,
                       ReportOn({.layout = {.dp = 4}, .fault = {sim::Fault::kDataImbalance, -1, 0.4}}));
  EXPECT_TRUE(NamesTheFault(reported)) << Story(reported);
}

TEST(Findings, OneStepIsInconclusive) {
  ASSERT_OK_AND_ASSIGN(
      const Reported reported,
      ReportOn({.layout = k3dLayout, .fault = {sim::Fault::kSlowGpu, 5, 1}, .steps = 1, .ranges = true}));
  EXPECT_THAT(reported.report.findings, IsEmpty());
  EXPECT_THAT(reported.verdict().front(), HasSubstr("Inconclusive"));
}

TEST(Findings, TheVictimsOfAMissingRankAreNotBlamed) {
  ASSERT_OK_AND_ASSIGN(const Reported reported,
                       ReportOn({.layout = k3dLayout, .fault = {sim::Fault::kSlowGpu, 5, 1}, .missing_ranks = {5}}));
  EXPECT_THAT(reported.report.findings, IsEmpty()) << Story(reported);
  EXPECT_THAT(reported.verdict().front(), HasSubstr("Inconclusive"));
}

TEST(Findings, ARankWithNoPeerIsSaidToHaveNone) {
  ASSERT_OK_AND_ASSIGN(const Reported reported, ReportOn({.layout = {.pp = 4, .microbatches = 4}}));
  EXPECT_THAT(NotCheckedSentences(reported.report), Contains(HasSubstr("The GPUs of ranks 0-3 were not checked")));
  EXPECT_THAT(reported.verdict().front(), HasSubstr("(not checked: GPUs that have no peer"));
  EXPECT_THAT(reported.report.warnings, IsEmpty());
}

TEST(Breakdown, AccountsForTheWholeStep) {
  for (const uint64_t seed : Seeds(1, 30)) {
    ASSERT_OK_AND_ASSIGN(const Reported reported, ReportOn(RandomJob(seed, 16)));
    const Report& report = reported.report;
    EXPECT_NEAR(report.time.total() / report.duration_ns, 1, 0.02) << Story(reported);
    double parts_ns = 0;
    for (const Breakdown& part : report.parts) parts_ns += part.total();
    EXPECT_NEAR(parts_ns / report.time.total(), 1, 1e-6) << Story(reported);
  }
}

TEST(Breakdown, AnEvenPipelineHasItsTheoreticalBubble) {
  ASSERT_OK_AND_ASSIGN(const Reported reported,
                       ReportOn({.layout = {.pp = 4, .microbatches = 2, .layers = 8, .activation_bytes = 1 << 20}}));
  EXPECT_DOUBLE_EQ(reported.report.theoretical_bubble, 0.6);
  EXPECT_EQ(reported.report.verdict.largest_cost.kind, Verdict::Cost::kPipelineBubble);
  EXPECT_NEAR(reported.report.verdict.largest_cost.share, 0.6, 0.03);
}

TEST(Breakdown, NamesTheLargestCostWhenAllRanksAreAlike) {
  const auto largest = [](const sim::Config& config) {
    const absl::StatusOr<Reported> reported = ReportOn(config);
    return std::pair(reported.value().report.verdict.largest_cost.kind, reported->verdict().back());
  };
  EXPECT_EQ(largest({.layout = {.dp = 2}}).first, Verdict::Cost::kCompute);
  EXPECT_EQ(largest({.layout = {.dp = 2, .layer_bytes = 1 << 20}, .launch_ns = 3 * kMillisecond}).first,
            Verdict::Cost::kLaunchBound);
  const auto [kind, last_sentence] = largest({.layout = {.dp = 2, .layer_bytes = uint64_t{16} << 30}});
  EXPECT_EQ(kind, Verdict::Cost::kExposedCommunication);
  EXPECT_THAT(last_sentence, HasSubstr("times as long as forward"));
}

TEST(Diff, PutsTheLargestChangeFirst) {
  const sim::Layout layout = {.dp = 4, .layers = 6, .layer_bytes = 256 << 20};
  ASSERT_OK_AND_ASSIGN(const Reported before, ReportOn({.layout = layout}));
  ASSERT_OK_AND_ASSIGN(const Reported after, ReportOn({.layout = layout, .fault = {sim::Fault::kLostOverlap}}));
  const Diff diff = Compare({before.simulated.timeline, before.report}, {after.simulated.timeline, after.report});
  EXPECT_EQ(diff.costs.front().name, "transfer_ns");
  EXPECT_GT(diff.step.median.after_ns, diff.step.median.before_ns);
  EXPECT_THAT(DiffSummary(diff), HasSubstr("Overlap fell"));

  const Diff same = Compare({before.simulated.timeline, before.report}, {before.simulated.timeline, before.report});
  EXPECT_THAT(DiffSummary(same), HasSubstr("within the steps' own variation"));
  EXPECT_THAT(same.settings, IsEmpty());
}

}  // namespace
}  // namespace ndtrace
