// What the report and the diff say of simulated jobs, in JSON and in text.

#include <nlohmann/json.hpp>

#include "daemon/output/render.h"
#include "tests/support/simulated.h"

namespace ndtrace {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::Not;
using ::testing::StartsWith;
using Document = nlohmann::json;

struct Outputs {
  explicit Outputs(const sim::Config& config)
      : simulated(Simulate(config).value()),
        report(Analyse(simulated.timeline).value()),
        json(Document::parse(RenderJson(simulated.timeline, report, ""))),
        text(RenderText(simulated.timeline, report)) {}

  std::string headline() const { return json["verdict"][0]; }
  double step_ns(const char* cost) const { return json["breakdown"]["time"][cost]; }

  Simulated simulated;
  Report report;
  Document json;
  std::string text;
};

Diff DiffOf(const Outputs& before, const Outputs& after) {
  return Compare({before.simulated.timeline, before.report}, {after.simulated.timeline, after.report});
}

// Rank 1 stands still for `size` times its compute, in every `period`th step.
sim::Config JobWithPauses(double size, int period) {
  return {.layout = {.dp = 4}, .fault = {sim::Fault::kPauses, 1, size, period}, .steps = 20};
}

TEST(Outputs, AnAllClearSaysWhatWasNotCheckedAndWarnsOfNothing) {
  const Outputs healthy({.layout = {.dp = 4}});
  EXPECT_EQ(healthy.headline(), "No rank holds the others up (not checked: links).");
  EXPECT_EQ(healthy.json["quality"]["warnings"], Document::array());
  ASSERT_EQ(healthy.json["quality"]["not_checked"].size(), 1);
  EXPECT_THAT(healthy.text, HasSubstr("Links were not checked: there is only one communicator"));
  EXPECT_EQ(healthy.json["steps"]["schedule"], nullptr);
  EXPECT_EQ(healthy.json["interludes"], Document::array());
}

TEST(Outputs, AFindingHasItsStepsItsNextActionAndOneFigure) {
  const Outputs pauses(JobWithPauses(3, 5));
  ASSERT_EQ(pauses.json["findings"].size(), 1);
  const Document& finding = pauses.json["findings"][0];
  EXPECT_EQ(finding["steps"], Document({4, 9, 14, 19}));
  EXPECT_EQ(finding["cause"], nullptr);
  EXPECT_THAT(pauses.headline(), AllOf(StartsWith("Rank 1 "), HasSubstr(" in steps 4,9,14,19;")));
  EXPECT_THAT(pauses.text, AllOf(HasSubstr(finding["next"].get<std::string>()), Not(HasSubstr("\n  rank 1 "))));
  const Document& steps = pauses.json["steps"];
  EXPECT_EQ(steps["p99_ns"], std::ranges::max(pauses.simulated.timeline.steps, {}, &JobStep::duration_ns).duration_ns);
  EXPECT_GT(steps["mean_ns"].get<double>(), 1.3 * steps["median_ns"].get<double>());

  const Outputs steady({.layout = {.dp = 4}, .fault = {sim::Fault::kSlowGpu, 1, 0.3}});
  EXPECT_EQ(steady.json["findings"][0]["steps"], nullptr);
}

TEST(Outputs, OneLongPauseIsNeitherHiddenNorTheLargestCost) {
  sim::Config config = JobWithPauses(100, 15);
  config.layout.dp = 2;
  const Outputs paused(config);
  EXPECT_EQ(paused.json["findings"], Document::array());
  EXPECT_THAT(paused.headline(), AllOf(HasSubstr("but step 14 took"), HasSubstr("idle (host) on rank 1")));
  EXPECT_GT(paused.step_ns("idle_host_ns"), paused.step_ns("compute_ns"));
  EXPECT_EQ(paused.json["largest_cost"]["kind"], "compute");
}

TEST(Outputs, AGpuThatIdlesWithItsWorkLaunchedHasIdleAsItsLargestCost) {
  Outputs job({.layout = {.dp = 2}});
  job.report.time.idle_stream = 2 * job.report.duration_ns;
  job.report.duration_ns *= 3;
  job.report.verdict = ReachVerdict(job.simulated.timeline, job.report);
  const Document cost = Document::parse(RenderJson(job.simulated.timeline, job.report, ""))["largest_cost"];
  EXPECT_EQ(cost["kind"], "idle");
  EXPECT_NEAR(cost["share"].get<double>(), 2.0 / 3, 1e-6);
}

TEST(Outputs, AnOptimizerOnTheCpuAndItsCopiesAreCostsOfTheirOwn) {
  const sim::Layout layout = {.dp = 2, .sharding = sim::Sharding::kZero2};
  sim::Config config{layout};
  config.layout.cpu_optimizer = true;
  const Outputs plain({layout}), offloaded(config);
  EXPECT_GT(offloaded.step_ns("copy_ns"), 0);
  EXPECT_GE(offloaded.step_ns("to_host_bytes"), layout.layers * layout.layer_bytes / layout.dp);
  EXPECT_NEAR(offloaded.report.time.total() / offloaded.report.duration_ns, 1, 0.01);
  EXPECT_THAT(offloaded.text, AllOf(HasSubstr("The optimizer runs on the CPU"), HasSubstr("Copies move ")));
  EXPECT_THAT(plain.text, Not(HasSubstr("on the CPU")));
  EXPECT_THAT(RenderText(DiffOf(plain, offloaded)), HasSubstr("  copy\n"));
}

TEST(Outputs, ExposedReductionsAreExplainedWithoutAFinding) {
  sim::Config config{.layout = {.dp = 4, .layers = 6, .layer_bytes = uint64_t{1} << 30}};
  const Outputs long_transfers(config);
  EXPECT_THAT(long_transfers.text, HasSubstr("outlast the backward pass"));
  config.layout.overlap = false;
  const Outputs launched_last(config);
  EXPECT_THAT(launched_last.text, HasSubstr("launched only at the end of the backward pass"));
  for (const Outputs* job : {&long_transfers, &launched_last}) EXPECT_EQ(job->json["findings"], Document::array());

  config.layout.overlap = true;
  config.fault.kind = sim::Fault::kLostOverlap;
  EXPECT_THAT(Outputs(config).text, HasSubstr("although they are launched during it"));
  EXPECT_THAT(Outputs({.layout = {.dp = 4, .layers = 6, .layer_bytes = 1 << 20}}).text, Not(HasSubstr("of gradients")));
}

TEST(Outputs, ServingHasTimesForEachKindOfStep) {
  const Outputs serving(sim::RandomJobWith(sim::Traffic::kServing, 1));
  const Document& kinds = serving.json["steps"]["kinds"];
  EXPECT_GT(kinds["prefill"]["median_ns"], kinds["decode"]["p99_ns"]);
  EXPECT_THAT(serving.text, AllOf(HasSubstr(" decode steps: median "), HasSubstr(" prefill step")));
  EXPECT_EQ(serving.json["steps"]["outliers"], Document::array());
  EXPECT_EQ(serving.json["findings"], Document::array());
}

TEST(Outputs, InterludesAndTheScheduleAreNamed) {
  const Outputs job({.layout = {.dp = 2}, .steps = 10, .interludes = {.evaluation_period = 4}});
  ASSERT_EQ(job.json["interludes"].size(), 2);
  EXPECT_EQ(job.json["interludes"][0]["kind"], "evaluation");
  double interludes_ns = 0;
  for (const Document& each : job.json["interludes"]) interludes_ns += each["duration_ns"].get<double>();
  EXPECT_NEAR(job.report.interludes.at(0).share, interludes_ns / (interludes_ns + job.report.steady.total_ns()), 0.02);
  EXPECT_THAT(job.text, HasSubstr("2 evaluations between steps took "));

  const Outputs pipeline({.layout = k3dLayout});
  EXPECT_EQ(pipeline.json["steps"]["schedule"], "1f1b");
  EXPECT_THAT(pipeline.text, HasSubstr("schedule 1f1b"));
}

TEST(Outputs, ADiffSeesLongStepsThatLeaveTheMedianAsItWas) {
  const Outputs healthy({.layout = {.dp = 4}, .seed = 2, .steps = 20}), pauses(JobWithPauses(3, 5));
  const Document worse = Document::parse(RenderJson(DiffOf(healthy, pauses)));
  EXPECT_THAT(worse["summary"].get<std::string>(),
              AllOf(StartsWith("The mean step went from"), HasSubstr("longer, through long steps"),
                    HasSubstr("New finding: slow_host on rank 1.")));
  EXPECT_EQ(worse["step"]["within_noise"], false);
  EXPECT_EQ(worse["step"]["after_ns"], pauses.json["steps"]["median_ns"]);
  EXPECT_EQ(worse["step"]["mean"]["after_ns"], pauses.json["steps"]["mean_ns"]);
  EXPECT_EQ(worse["step"]["p99"]["after_ns"], pauses.json["steps"]["p99_ns"]);
  EXPECT_EQ(Document::parse(RenderJson(DiffOf(pauses, healthy)))["findings"]["gone"][0]["ranks"], Document({1}));

  EXPECT_EQ(DiffOf(healthy, Outputs(JobWithPauses(10, 15))).step.outcome, Diff::Times::kOneStep);
  const Outputs again({.layout = {.dp = 4}, .seed = 3, .steps = 20});
  EXPECT_EQ(DiffOf(healthy, again).step.outcome, Diff::Times::kWithinNoise);
}

}  // namespace
}  // namespace ndtrace
