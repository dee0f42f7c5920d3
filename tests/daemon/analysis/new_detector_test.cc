// A detector that neither the report nor the renderers know of must reach every output.

#include <nlohmann/json.hpp>

#include "daemon/output/page/html.h"
#include "daemon/output/render.h"
#include "tests/support/simulated.h"

namespace ndtrace {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::StartsWith;

// Says that rank 1 would compute twice as fast without its fault.
Detections DetectHotGpu(const DetectorInput& input) {
  Finding finding{.kind = "hot_gpu",
                  .ranks = {input.timeline, {1}},
                  .evidence = {{"throttled_time", Measurement::kNanoseconds, 3e6, 1e6, 2},
                               {"temperature", Measurement::kCount, 91}}};
  finding.without_fault = [](const GpuTask& task) {
    return TimeFactors{.gpu = task.index == 1 && IsComputePhase(task.phase) ? 0.5 : 1};
  };
  return {{finding}, {{"no_temperature_sensor", {input.timeline, {2, 3}}}}, {{"fan_speed"}}};
}

TEST(ANewDetector, IsReplayedAndReportedInEveryFormat) {
  ASSERT_OK_AND_ASSIGN(const Simulated simulated,
                       Simulate({.layout = {.dp = 4}, .fault = {sim::Fault::kSlowGpu, 1, 1}}));
  const Timeline& timeline = simulated.timeline;
  ASSERT_OK_AND_ASSIGN(const Report report, Analyse(timeline, std::array{&DetectHotGpu}));
  ASSERT_OK_AND_ASSIGN(const double slowdown, sim::TrueSlowdown(simulated.job));

  const auto json = nlohmann::json::parse(RenderJson(timeline, report, ""));
  ASSERT_EQ(json["findings"].size(), 1);
  const nlohmann::json& finding = json["findings"][0];
  EXPECT_EQ(finding["kind"], "hot_gpu");
  EXPECT_EQ(finding["ranks"], nlohmann::json::array({1}));
  EXPECT_NEAR(finding["saving"].get<double>(), 1 - 1 / slowdown, 0.04);
  const auto summary = finding["summary"].get<std::string>();
  const auto evidence = finding["evidence"].get<std::vector<std::string>>();
  EXPECT_THAT(summary, AllOf(StartsWith("hot gpu on rank 1 ("), HasSubstr("; fixing it saves ")));
  ASSERT_THAT(evidence,
              ElementsAre(StartsWith("throttled time is 3.00 ms a step against 1.00 ms on its peers, in 2 of "),
                          "temperature is 91"));
  EXPECT_THAT(json["verdict"][0].get<std::string>(), StartsWith("Hot gpu on rank 1"));
  const std::string warning = "No temperature sensor on ranks 2-3.";
  EXPECT_EQ(json["quality"]["warnings"].back(), warning);
  EXPECT_EQ(json["quality"]["not_checked"], nlohmann::json::array({"Not checked: fan speed."}));

  ASSERT_OK_AND_ASSIGN(const std::string page, RenderHtml(timeline, report));
  for (const std::string& output : {RenderText(timeline, report), page}) {
    EXPECT_THAT(output,
                AllOf(HasSubstr("hot_gpu"), HasSubstr(summary.substr(1)), HasSubstr(evidence[0]), HasSubstr(warning)));
  }
}

// Says that nothing would change without rank 2's fault.
Detections DetectLoudFan(const DetectorInput& input) {
  return {{{.kind = "loud_fan",
            .ranks = {input.timeline, {2}},
            .without_fault = [](const GpuTask&) { return TimeFactors{}; },
            .least_saving = 0.02}}};
}

TEST(AFindingThatSavesTooLittle, IsAWarningUnlessAnotherFaultMayHideIt) {
  ASSERT_OK_AND_ASSIGN(const Simulated simulated, Simulate({.layout = {.dp = 4}}));
  ASSERT_OK_AND_ASSIGN(const Report alone, Analyse(simulated.timeline, std::array{&DetectLoudFan}));
  EXPECT_TRUE(alone.findings.empty());
  EXPECT_THAT(RenderText(simulated.timeline, alone), HasSubstr("Loud fan on rank 2."));

  ASSERT_OK_AND_ASSIGN(const Report both, Analyse(simulated.timeline, std::array{&DetectLoudFan, &DetectHotGpu}));
  EXPECT_EQ(both.findings.size(), 2);
}

}  // namespace
}  // namespace ndtrace
