// What holds in every report, over all the traffic and faults that the simulator has.

#include <nlohmann/json.hpp>

#include "absl/strings/str_cat.h"
#include "daemon/output/render.h"
#include "tests/support/simulated.h"

namespace ndtrace {
namespace {

using Json = nlohmann::json;

struct Judged {
  Simulated simulated;
  Json report;

  const sim::Config& config() const { return simulated.job.config(); }
};

// Seeds go through every kind of traffic: healthy, with a steady fault, and with an uneven one.
sim::Config JobOf(uint64_t seed) {
  sim::Config config = sim::RandomJobWith(static_cast<sim::Traffic>(seed % sim::kTrafficCount), seed);
  const uint64_t round = seed / sim::kTrafficCount;
  if (round % 3 == 1) config.fault = sim::RandomFault(config.layout, seed);
  if (round % 3 == 2) config = sim::WithRandomUnevenFault(config);
  if (round % 2 == 1) config.ranks_per_host = 2, config.clock_offset_ns = kSecond, config.clock_drift_ppm = 20;
  return config;
}

absl::StatusOr<Judged> Judge(const sim::Config& config) {
  const sim::Detail detail = config.custom_collective.empty() ? sim::Detail::kDigests : sim::Detail::kSegments;
  NDT_ASSIGN_OR_RETURN(Simulated simulated, Simulate(config, {}, detail));
  NDT_ASSIGN_OR_RETURN(const Report report, Analyse(simulated.timeline));
  Json json = Json::parse(RenderJson(simulated.timeline, report, ""));
  return Judged{std::move(simulated), std::move(json)};
}

void EveryInstantLiesInAStepOrAnInterlude(const Timeline& timeline) {
  ASSERT_FALSE(timeline.steps.empty());
  std::vector<std::pair<int64_t, int64_t>> periods;
  for (const JobStep& step : timeline.steps) periods.emplace_back(step.start_ns, step.end_ns);
  for (const Interlude& interlude : timeline.interludes) periods.emplace_back(interlude.start_ns, interlude.end_ns);
  std::ranges::sort(periods);
  int64_t covered_ns = timeline.steps.front().start_ns;
  for (const auto& [start_ns, end_ns] : periods) {
    if (covered_ns >= timeline.steps.back().end_ns) break;
    EXPECT_LE(start_ns - covered_ns, 0) << "a gap between steps";
    covered_ns = std::max(covered_ns, end_ns);
  }
}

// Neither noise, jitter, interludes nor the clocks' error is any rank's fault, and a fault's victims are not to blame.
void OnlyCulpritsAreBlamed(const Judged& judged) {
  const sim::Fault& fault = judged.config().fault;
  const std::vector<int> culprits = judged.simulated.job.Culprits();
  for (const Json& finding : judged.report["findings"]) {
    const std::string kind = finding["kind"];
    const std::vector<int> ranks = finding["ranks"];
    if (!kind.starts_with("slow_") || (kind == fault.finding() && fault.rank < 0)) continue;
    // Any member of a slow communicator may have the slow link.
    const bool right = kind == "slow_link"
                           ? fault.kind == sim::Fault::kSlowLink && std::ranges::count(ranks, fault.rank)
                           : std::ranges::includes(culprits, ranks);
    EXPECT_TRUE(right) << finding["summary"];
  }
}

// A stage's or replica's extra work does not vanish with its fault, but is shared out evenly.
absl::StatusOr<double> TrueSaving(const sim::Job& job) {
  sim::Config even = job.config();
  const sim::Fault fault = even.fault;
  if (fault.kind != sim::Fault::kStageImbalance && fault.kind != sim::Fault::kDataImbalance) {
    NDT_ASSIGN_OR_RETURN(const double slowdown, sim::TrueSlowdown(job));
    return 1 - 1 / slowdown;
  }
  even.fault = {};
  even.layout.layer_ns *=
      1 + fault.size / (fault.kind == sim::Fault::kStageImbalance ? even.layout.pp : even.layout.dp);
  NDT_ASSIGN_OR_RETURN(const sim::Job twin, sim::Job::Run(even));
  return 1 - Share(twin.MeanStepNs(), job.MeanStepNs());
}

void ACostlyFaultGetsNoAllClear(const Judged& judged, double true_saving) {
  if (true_saving < 0.1 || !judged.report["findings"].empty()) return;
  EXPECT_THAT(judged.report["verdict"][0].get<std::string>(), ::testing::Not(::testing::StartsWith("No rank holds")))
      << "the fault costs " << true_saving;
}

// Adds the error of the planted fault's saving to `errors`. docs/accuracy.md says where the replay is furthest off.
void ASavingIsWhatTheMeanStepWouldGain(const Judged& judged, double true_saving, std::vector<double>& errors) {
  const Json& findings = judged.report["findings"];
  for (const Json& finding : findings) {
    if (finding["saving"].is_null()) continue;
    const double saving = finding["saving"];
    EXPECT_TRUE(saving >= 0 && saving < 1) << finding["summary"];
    if (findings.size() == 1 && finding["kind"] == judged.config().fault.finding()) {
      EXPECT_NEAR(saving, true_saving, 0.2) << finding["summary"];
      errors.push_back(std::abs(saving - true_saving));
    }
  }
}

void TheIdealStepIsNoLongerThanTheMeasuredOne(const Json& what_if) {
  if (what_if["ideal_ns"].is_null()) {
    EXPECT_TRUE(what_if["slowdown"].is_null());
    EXPECT_TRUE(what_if.contains("reason") && what_if["reason"].is_string()) << what_if;
    return;
  }
  EXPECT_LE(what_if["ideal_ns"], what_if["measured_ns"]);
  EXPECT_GE(what_if["slowdown"], 1);
}

void WhatIsUnknownIsNull(const Judged& judged) {
  const Json& steps = judged.report["steps"];
  const sim::Layout& layout = judged.config().layout;
  CheckMesh(judged.simulated);
  if (!steps["microbatches"].is_null()) {
    EXPECT_EQ(steps["microbatches"], layout.microbatches);
  }
  if (layout.pp == 1) {
    EXPECT_TRUE(steps.value("schedule", Json("absent")).is_null());
  }
  // One communicator has no other to be compared with.
  if (judged.report["findings"].empty() && layout.world_size() == layout.dp && layout.replicas * layout.ep == 1) {
    EXPECT_FALSE(judged.report["quality"].value("not_checked", Json()).empty());
  }
}

TEST(Rules, HoldInEveryReport) {
  std::vector<double> errors;
  for (const uint64_t seed : Seeds(9'000, 12 * sim::kTrafficCount)) {
    const sim::Config config = JobOf(seed);
    SCOPED_TRACE(absl::StrCat("seed ", seed, ", traffic ", seed % sim::kTrafficCount, ", ", config.layout.ToString(),
                              ": ", std::string(sim::kFaultNames[config.fault.kind]), " of ", config.fault.size,
                              " on rank ", config.fault.rank, " with period ", config.fault.period, " from step ",
                              config.fault.first_step));
    ASSERT_OK_AND_ASSIGN(const Judged judged, Judge(config));
    ASSERT_OK_AND_ASSIGN(const double true_saving, TrueSaving(judged.simulated.job));
    EveryInstantLiesInAStepOrAnInterlude(judged.simulated.timeline);
    OnlyCulpritsAreBlamed(judged);
    ACostlyFaultGetsNoAllClear(judged, true_saving);
    ASavingIsWhatTheMeanStepWouldGain(judged, true_saving, errors);
    TheIdealStepIsNoLongerThanTheMeasuredOne(judged.report["what_if"]);
    WhatIsUnknownIsNull(judged);
  }
  const size_t close = std::ranges::count_if(errors, [](double error) { return error <= 0.05; });
  std::cout << close << " of " << errors.size() << " simulated savings are within 5 points\n";
  EXPECT_GE(close, 0.75 * errors.size());
}

}  // namespace
}  // namespace ndtrace
