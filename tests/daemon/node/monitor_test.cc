#include <random>

#include "absl/strings/str_split.h"
#include "daemon/node/monitor/metrics.h"
#include "tests/daemon/node/scripted_node.h"

namespace ndtrace {
namespace {

using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Not;

TEST(SlowdownDetectorTest, NoticesALastingRiseAndNoWarmUpPauseOrNoise) {
  std::mt19937 random(2);
  for (int round = 0; round < 100; ++round) {
    SCOPED_TRACE(round);
    const int64_t step_ns = (200 + random() % 5000) * kMillisecond;
    SlowdownDetector detector;
    StepProgress progress{.period = 7, .stepped_ns = kSecond};
    const auto step = [&](double factor) {
      progress.repeated += progress.period;
      progress.stepped_ns += step_ns * factor * std::uniform_real_distribution(1.0, 1.15)(random);
      detector.Observe(progress);
      return detector.Check(0.25);
    };
    for (int i = 0, steps = 30 + random() % 400; i < steps; ++i) {
      ASSERT_FALSE(step(i < 3 || random() % 10 == 0 ? 50 : 1)) << i;
    }
    for (size_t i = 0; i < SlowdownDetector::kRecentSamples; ++i) ASSERT_FALSE(step(1));
    EXPECT_NEAR(detector.Usual().value_or(0), step_ns * 1.075, step_ns * 0.08);
    for (size_t i = 2; i < SlowdownDetector::kRecentSamples; ++i) ASSERT_FALSE(step(1.5));
    const Slowdown found = step(1.5).value_or(Slowdown());
    EXPECT_NEAR(found.usual_ns, step_ns * 1.075, step_ns * 0.08);
    EXPECT_GE(found.recent_ns, step_ns * 3 / 2);
  }
}

TEST(LagTest, ARankThatCountsMicrobatchesLeadsNobody) {
  pb::HostStatus host;
  for (const int steps : {100, 98, 400, 101}) {
    host.add_processes()->set_steps(steps);
    host.mutable_processes()->rbegin()->set_lag_steps(0);
  }
  SetLags({&host});
  std::vector<int> lags;
  for (const auto& process : host.processes()) lags.push_back(process.has_lag_steps() ? process.lag_steps() : -1);
  EXPECT_THAT(lags, ::testing::ElementsAre(1, 3, -1, 0));
}

class MonitorTest : public NodeTest {
 protected:
  static constexpr int64_t kInterval = 100 * kSecond;

  void SetUp() override {
    options_.automatic = {.threshold = 0.5, .interval_ns = kInterval};
    Restart();
  }

  // All agents make a step every so many tenths of a second. Gives the jobs that came due for a capture.
  std::vector<std::string> Train(int tenths, int64_t duration_ns) {
    std::vector<std::string> due;
    for (int i = 0; i < duration_ns / (100 * kMillisecond); ++i) {
      for (ScriptedAgent& agent : agents_) {
        agent.step.assign(i % tenths == 0, {.communicator = 1, .function = pb::FUNCTION_ALL_REDUCE, .bytes = 4096});
      }
      Pass(100 * kMillisecond);
      for (const auto& slowed : node_->captures.FindSlowedJobs()) due.push_back(slowed.request.job().name());
    }
    return due;
  }

  // Gives the recording's id.
  uint64_t Begin(const std::string& automatic, int64_t keep_ns = 0) {
    pb::StartRequest request;
    request.set_automatic(automatic);
    request.set_keep_ns(keep_ns);
    const RecordingPlan plan{RandomId(), Now() + kLeadNs, {}, 0, "another host's clock"};
    EXPECT_EQ(Drive([&] { return node_->recordings.Start(kAlice, request, plan); }).status(), absl::OkStatus());
    return plan.id;
  }

  void End() {
    ASSERT_OK(Drive([&] { return node_->recordings.Stop(kAlice, {}, Now() + kLeadNs); }).status());
  }

  absl::Status Reserve(const Caller& caller = kAlice) {
    pb::PeerClaim claim;
    claim.set_interval_ns(kInterval);
    return node_->captures.ReserveCapture(caller, claim);
  }

  std::string Metrics() { return RenderMetrics(CollectMetrics(node_->jobs, node_->captures), folder_.path()); }
};

TEST_F(MonitorTest, NothingIsCapturedUnlessAskedFor) {
  options_.automatic = {};
  Restart();
  Join("job", 0);
  Train(1, 10 * kSecond);
  EXPECT_THAT(Train(4, 20 * kSecond), IsEmpty());
}

TEST_F(MonitorTest, TheHostOfRankZeroGoesFirst) {
  Join("elsewhere", 8);
  Join("here", 0);
  EXPECT_THAT(Train(1, 10 * kSecond), IsEmpty());
  EXPECT_THAT(Train(4, 10 * kSecond), ::testing::ElementsAre("here", "elsewhere"));
}

TEST_F(MonitorTest, OneSlowdownIsOneCaptureAndTheNextWaitsForTheInterval) {
  Join("job", 0);
  Train(1, 10 * kSecond);
  ASSERT_EQ(Train(2, 5 * kSecond).size(), 1);
  Begin("slow");
  End();
  EXPECT_THAT(Train(2, 70 * kSecond), IsEmpty());
  EXPECT_THAT(Train(5, 25 * kSecond), IsEmpty());
  EXPECT_EQ(Train(5, 10 * kSecond).size(), 1);
}

TEST_F(MonitorTest, ACaptureIsReservedOnceAnIntervalAndOnlyForOnesOwnJob) {
  Join("job", 0);
  EXPECT_TRUE(absl::IsNotFound(Reserve(kBob)));
  ASSERT_OK(Reserve());
  Pass(kInterval - kSecond);
  EXPECT_TRUE(absl::IsAlreadyExists(Reserve()));
  Pass(kSecond);
  ASSERT_OK(Reserve());
}

TEST_F(MonitorTest, TheVerdictAndTheRateLimitOutlastARestart) {
  Join("job", 0);
  pb::AutomaticCapture outcome;
  outcome.set_recording(Begin("slow"));
  outcome.set_verdict("Rank 0 is slow.");
  End();
  node_->captures.SaveOutcome(outcome);
  Restart();
  outcome.set_reason("slow");
  EXPECT_EQ(ListJobs(node_->jobs, kAlice).jobs(0).automatic().SerializeAsString(), outcome.SerializeAsString());
  EXPECT_TRUE(absl::IsAlreadyExists(Reserve()));
}

TEST_F(MonitorTest, ACaptureDoesNotHideARecordingThatIsYetToBeFetched) {
  Join("job", 0);
  const uint64_t own = Begin("");
  End();
  const uint64_t automatic = Begin("slow");
  End();
  for (const uint64_t id : {own, automatic})
    EXPECT_EQ(PrepareFetch(node_->jobs, kAlice, {})->head.manifest().recording(), id);
}

TEST_F(MonitorTest, ARollingRecordingOutlastsTheLimitAndARestartAndASnapshotOutlastsItsWindow) {
  options_.default_duration_ns = 5 * kSecond;
  Restart();
  ScriptedAgent& agent = Join("job", 0);
  Begin("", 2 * kSecond);
  Pass(10 * kSecond);
  Restart();
  ASSERT_OK(agent.Connect(*node_));
  Pass(10 * kSecond);
  ASSERT_OK_AND_ASSIGN(PartFiles snapshot, PrepareFetch(node_->jobs, kAlice, {}));
  Pass(10 * kSecond);
  EXPECT_TRUE(ListJobs(node_->jobs, kAlice).jobs(0).recording());
  EXPECT_NEAR(StoredLaunches(snapshot, agent), 23, 3);  // Ten a second.
  snapshot = {};
  EXPECT_TRUE(std::filesystem::is_empty(folder_.path() / kSnapshotsFolder));
}

TEST_F(MonitorTest, ClockProbesFollowTheWindowAndStayWithItThroughAHang) {
  ScriptedAgent& agent = Join("job", 0);
  const uint64_t id = Begin("", 2 * kSecond);
  const auto probe_for = [&](int tenths) {
    for (int i = 0; i < tenths; ++i) {
      Pass(100 * kMillisecond);
      pb::ClockExchange exchange;
      exchange.set_sent_ns(now_);
      node_->recordings.AddClockProbe(id, exchange);
    }
    return CollectMetrics(node_->jobs, node_->captures).jobs.at(0).probes.exchanges(0).sent_ns();
  };
  const int64_t oldest_ns = probe_for(100);
  EXPECT_EQ(oldest_ns, now_ - 4 * kSecond);
  agent.silent = true;
  EXPECT_EQ(probe_for(100), oldest_ns);
  agent.silent = false;
  EXPECT_EQ(probe_for(10), oldest_ns);
}

TEST_F(MonitorTest, LabelSetsAreBoundedAndWhatIsLeftOutIsCounted) {
  for (size_t rank = 0; rank < kMaxMetricRanks + 3; ++rank) Join("large", rank);
  for (size_t job = 0; job < kMaxMetricJobs + 4; ++job) Join(absl::StrCat(job, std::string(1000, 'x')), 0);
  const std::string text = Metrics();
  size_t jobs = 0, ranks = 0;
  for (const std::string& line : std::vector<std::string>(absl::StrSplit(text, '\n'))) {
    jobs += line.starts_with("ndtrace_job_processes{");
    ranks += line.starts_with("ndtrace_rank_up{");
    ASSERT_LT(line.size(), 300);
  }
  EXPECT_EQ(jobs, kMaxMetricJobs);
  EXPECT_EQ(ranks, kMaxMetricRanks);
  EXPECT_THAT(text, HasSubstr("\nndtrace_omitted_jobs 5\n"));
  EXPECT_THAT(text, HasSubstr(absl::StrCat("\nndtrace_omitted_ranks ", 3 + kMaxMetricJobs + 4, "\n")));

  for (ScriptedAgent& agent : agents_) Exit(agent);
  EXPECT_THAT(Metrics(), Not(HasSubstr("job_name")));
}

TEST_F(MonitorTest, AStallAndAClockBoundBecomeMetrics) {
  Join("job", 0);
  NodeMetrics metrics = CollectMetrics(node_->jobs, node_->captures);
  metrics.jobs.at(0).status.mutable_job()->set_stalled_ns(90 * kSecond);
  for (int i = 1; i <= 20; ++i) {
    pb::ClockExchange& exchange = *metrics.jobs[0].probes.add_exchanges();
    exchange.set_sent_ns(i * kSecond);
    exchange.set_most_ns(50'000);
  }
  const std::string text = RenderMetrics(metrics, folder_.path());
  EXPECT_THAT(text, HasSubstr("ndtrace_job_stalled_seconds{job_name=\"job\",uid=\"1000\"} 90\n"));
  EXPECT_THAT(text, HasSubstr("ndtrace_job_clock_bound_seconds{"));
}

}  // namespace
}  // namespace ndtrace
