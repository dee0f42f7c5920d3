#include "daemon/analysis/hang/hang.h"

#include "absl/strings/str_join.h"
#include "daemon/output/hang_render.h"
#include "tests/daemon/node/scripted_node.h"
#include "tests/sim/hang.h"
#include "tests/support/simulated.h"

namespace ndtrace {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;

RecentOperations LedgerOf(const std::vector<Operation>& rows) {
  pb::Operations columns;
  EncodeRows(rows, columns);
  RecentOperations ledger;
  EXPECT_EQ(ledger.Add(columns), absl::OkStatus());
  return ledger;
}

TEST(RecentOperations, AQuietCommunicatorOutlastsTheRing) {
  std::vector<Operation> rows(2 * RecentOperations::kRingSize, {.communicator = 1});
  for (size_t i = 0; i < rows.size(); ++i) rows[i].sequence = i;
  rows.insert(rows.begin(), {.communicator = 2, .function = pb::FUNCTION_SEND, .peer = 5});
  const pb::LedgerSnapshot snapshot = LedgerOf(rows).Snapshot();
  EXPECT_EQ(snapshot.history_size(), RecentOperations::kRingSize);
  EXPECT_EQ(snapshot.channels(0).peer(), 5);
  EXPECT_EQ(snapshot.channels(0).count(), 1);
  EXPECT_FALSE(snapshot.partial());
}

TEST(RecentOperations, TheHistoryBeginsAfterAGapAndLeavesGraphsOut) {
  const pb::LedgerSnapshot snapshot =
      LedgerOf({{.sequence = 0}, {.sequence = 4}, {.flags = pb::OPERATION_REPLAYED}, {.sequence = 5}}).Snapshot();
  EXPECT_EQ(snapshot.history_size(), 2);
  EXPECT_EQ(snapshot.channels(0).count(), 6);
  EXPECT_TRUE(snapshot.partial() && snapshot.graphs());
}

TEST(GpuProgress, WorkStaysUnfinishedUntilItsStreamFinishesSomethingLater) {
  GpuProgress gpu;
  const auto add = [&](const std::vector<Activity>& rows, uint64_t operations) {
    pb::Activities columns;
    EncodeRows(rows, columns);
    gpu.Add(columns, operations, HostTime{kSecond});
  };
  add({{.stream = 7, .correlation = 2, .unfinished = true}, {.stream = 7, .correlation = ~0U, .unfinished = true}}, 10);
  add({{.stream = 8, .correlation = 3}}, 10);
  EXPECT_EQ(gpu.Earliest(10).value().correlation, ~0U);
  EXPECT_FALSE(gpu.Earliest(11));
  add({{.stream = 7, .correlation = 4, .unfinished = true}}, 11);
  EXPECT_EQ(gpu.Earliest(11).value().correlation, ~0U);
  add({{.stream = 7, .correlation = 5}}, 11);
  EXPECT_FALSE(gpu.Earliest(11));
}

pb::JobSnapshot SnapshotOfHung(const sim::Job& job, const std::vector<sim::HungRank>& ranks, bool recorded) {
  pb::JobSnapshot snapshot;
  for (int rank = 0; rank < job.world_size(); ++rank) {
    if (job.HostOf(rank) == snapshot.hosts_size()) snapshot.add_hosts()->set_wall_ns(1000 * kSecond);
    pb::ProcessSnapshot& process = *snapshot.mutable_hosts(job.HostOf(rank))->add_processes();
    const sim::HungRank& hung = ranks[rank];
    const bool running = hung.state == pb::ProcessSnapshot::RUNNING;
    process.set_rank(rank);
    process.set_world_size(job.world_size());
    process.set_state(hung.state);
    process.set_quiet_ns(30 * kSecond);
    process.set_silent_ns(running ? 0 : 30 * kSecond);
    process.set_gone_ns(hung.state == pb::ProcessSnapshot::DEAD ? 30 * kSecond : 0);
    *process.mutable_communicators() = sim::DefinitionsOf(job, rank).communicators();
    // A process that is halted takes its last operations with it.
    std::vector<Operation> sent = hung.enqueued;
    if (!running) sent.resize(sent.size() - std::min<size_t>(sent.size(), job.config().seed % 20));
    *process.mutable_ledger() = LedgerOf(sent).Snapshot();
    if (!recorded || !running) continue;
    *process.mutable_device() = hung.gpu;
    if (hung.gpu.has_operation()) {
      process.mutable_device()->set_operation(hung.gpu.operation() - (sent.size() - process.ledger().history_size()));
    }
  }
  return snapshot;
}

TEST(SimulatedHangs, NoVictimIsEverARootAndNearlyAllAreNamedInFull) {
  constexpr int kHangs = 300, kFaultyStep = 5;
  int hangs = 0, in_full = 0, double_faults = 0, both_named = 0;
  for (const uint64_t seed : Seeds(1, 2 * kHangs)) {
    if (hangs == kHangs) break;
    const sim::Config config{
        .layout = sim::RandomLayout(seed, seed % 4 == 1 ? 32 : 12), .seed = seed, .steps = kFaultyStep + 4};
    ASSERT_OK_AND_ASSIGN(const sim::Job job, sim::Job::Run(config));
    const auto kind = static_cast<sim::HangFault::Kind>(seed % sim::HangFault::kKinds);
    const std::optional<sim::HangFault> first = sim::RandomHangFault(job, kind, kFaultyStep, seed);
    if (!first) continue;
    std::vector faults = {*first};
    const auto second = sim::RandomHangFault(job, static_cast<sim::HangFault::Kind>(seed % 3), kFaultyStep, ~seed);
    if (seed % 5 == 0 && second && second->rank != first->rank && job.world_size() > 2) faults.push_back(*second);
    const std::optional<std::vector<sim::HungRank>> ranks = sim::RunUntilHung(job, faults);
    if (!ranks) continue;
    std::set<int> erring, culprits, roots;
    for (const sim::HangFault& fault : faults) {
      if ((*ranks)[fault.rank].erred) erring.insert(fault.rank);
      if ((*ranks)[fault.rank].root) culprits.insert(fault.rank);
    }
    const bool recorded = kind == sim::HangFault::kStuckKernel || seed % 4 == 0;
    ASSERT_OK_AND_ASSIGN(const Hang hang, AnalyseHang(SnapshotOfHung(job, *ranks, recorded)));
    for (const HangFinding& finding : hang.findings) roots.insert(finding.ranks.begin(), finding.ranks.end());
    const std::string story = absl::StrCat("seed ", seed, ", fault ", kind, " of ", faults.size(), ", culprits ",
                                           absl::StrJoin(culprits, " "), ", recorded ", recorded, ", ",
                                           job.layout().ToString(), "\n", RenderText(hang));
    EXPECT_TRUE(std::ranges::includes(erring, roots)) << story;
    const bool named = !roots.empty() && std::ranges::includes(roots, culprits);
    if (!named) std::cout << "Not in full: " << story;
    for (const int rank : culprits) EXPECT_EQ(std::ranges::count(hang.victims, rank), 0) << story;
    ++hangs;
    in_full += named;
    double_faults += erring.size() == 2;
    both_named += erring.size() == 2 && named;
  }
  std::cout << in_full << " of " << hangs << " named in full; of those with two faults, " << both_named << " of "
            << double_faults << "\n";
  EXPECT_EQ(hangs, kHangs);
  EXPECT_GE(in_full, 0.98 * kHangs);
  EXPECT_GE(double_faults, 20);
}

// Two ranks that all-reduce once for each call of Step.
class StallTest : public NodeTest {
 protected:
  void SetUp() override {
    options_.is_suspended = [this](pid_t pid) { return pid == suspended_; };
    NodeTest::SetUp();
    for (int rank = 0; rank < 2; ++rank) {
      pb::Batch batch;
      pb::Communicator& communicator = *batch.mutable_records()->mutable_meta()->add_communicators();
      communicator.set_id(1);
      communicator.set_rank(rank);
      communicator.set_size(2);
      ASSERT_OK(Join("job", rank).Send(*node_, batch));
    }
  }

  void Step(int rank) {
    const std::vector<Operation> rows = {{now_, 1, pb::FUNCTION_ALL_REDUCE, 0, steps_[rank]++, 4096}};
    pb::Batch batch;
    EncodeRows(rows, *batch.mutable_records()->mutable_ledger()->mutable_operations());
    EXPECT_EQ(agents_[rank].Send(*node_, batch), absl::OkStatus());
  }

  void Train(int steps, int64_t step_ns) {
    for (int i = 0; i < steps; ++i) {
      Pass(step_ns);
      Step(0);
      Step(1);
    }
  }

  int64_t TimeUntilLookedInto() {
    const int64_t began_ns = now_;
    while (node_->stalls.FindSilentJobs().empty() && now_ - began_ns < 1000 * kSecond) Pass(kSecond);
    return now_ - began_ns;
  }

  void Judge(bool stalled) {
    pb::PeerVerdict verdict;
    verdict.set_stalled(stalled);
    EXPECT_EQ(node_->stalls.ApplyVerdict(kAlice, verdict), absl::OkStatus());
    node_->stalls.SaveEvidence();
  }

  Hang Ask() { return AnalyseHang(node_->stalls.Snapshot(kAlice, {}).value()).value(); }
  int64_t StalledNs() { return ListJobs(node_->jobs, kAlice).jobs(0).stalled_ns(); }

  std::array<uint64_t, 2> steps_{};
  pid_t suspended_ = 0;
};

TEST_F(StallTest, ASilenceIsMeasuredByTheJobsOwnStepsAndPauses) {
  Train(10, kSecond);
  EXPECT_EQ(TimeUntilLookedInto(), 20 * kSecond);
  Train(30, 15 * kSecond);
  EXPECT_NEAR(TimeUntilLookedInto(), 60 * kSecond, 2 * kSecond);
  Train(1, 2000 * kSecond);
  EXPECT_EQ(TimeUntilLookedInto(), 240 * kSecond);
}

TEST_F(StallTest, APauseThatAllShareIsNoHang) {
  Train(10, kSecond);
  Pass(100 * kSecond);
  EXPECT_EQ(Ask().state, "inconclusive");
  EXPECT_THAT(Ask().findings, IsEmpty());
}

TEST_F(StallTest, AFlushThatNeverReturnsIsMentioned) {
  ASSERT_OK(Start().status());
  Train(10, kSecond);
  Pass(10 * kSecond);
  const Hang hang = Drive([&] { return Ask(); });
  EXPECT_EQ(hang.state, "inconclusive");
  EXPECT_THAT(hang.warnings, ElementsAre(::testing::StartsWith("CUPTI gives no records on ranks 0-1")));
}

TEST_F(StallTest, TheEvidenceOutlastsTheWatchdogAndTheDaemon) {
  Train(10, kSecond);
  Step(0);
  suspended_ = agents_[1].stream.pid;
  Pass(30 * kSecond);
  Judge(true);
  EXPECT_EQ(StalledNs(), 30 * kSecond);
  suspended_ = 0;
  for (ScriptedAgent& agent : agents_) Kill(agent), Pass(5 * kSecond), node_->stalls.SaveEvidence();
  for (int round = 0; round < 2; ++round, Restart()) {
    const Hang hang = Ask();
    ASSERT_EQ(hang.findings.size(), 1);
    EXPECT_EQ(hang.findings[0].cause, "stopped");
    EXPECT_THAT(hang.findings[0].ranks, ElementsAre(1));
    EXPECT_EQ(StalledNs(), 0);
    EXPECT_EQ(node_->stalls.Snapshot(kBob, {}).status().code(), absl::StatusCode::kNotFound);
  }
}

TEST_F(StallTest, AJobThatRecoversLeavesNoEvidence) {
  Train(10, kSecond);
  Step(0);
  Pass(30 * kSecond);
  Judge(true);
  EXPECT_FALSE(std::filesystem::is_empty(folder_.path() / kLedgersFolder));
  Step(1);
  node_->stalls.SaveEvidence();
  EXPECT_EQ(StalledNs(), 0);
  EXPECT_TRUE(std::filesystem::is_empty(folder_.path() / kLedgersFolder));
}

TEST_F(StallTest, TheFirstToDieIsNamedAfterARestart) {
  Train(10, kSecond);
  for (const int rank : {1, 0}) Kill(agents_[rank]), Pass(kSecond);
  node_->stalls.SaveEvidence();
  Restart();
  const Hang hang = Ask();
  EXPECT_EQ(hang.state, "ended");
  ASSERT_EQ(hang.findings.size(), 1);
  EXPECT_THAT(hang.findings[0].ranks, ElementsAre(1));
}

TEST_F(StallTest, KillingAHungJobEarlyKeepsItsCause) {
  Train(10, kSecond);
  Step(0);
  Pass(5 * kSecond);
  for (const int rank : {1, 0}) Kill(agents_[rank]), Pass(kSecond);
  const Hang hang = Ask();
  ASSERT_EQ(hang.findings.size(), 1);
  EXPECT_EQ(hang.findings[0].cause, "never_entered");
  EXPECT_THAT(hang.findings[0].ranks, ElementsAre(1));
}

TEST_F(StallTest, AStoppedRankThatIsKilledEarlyStaysStopped) {
  Train(10, kSecond);
  suspended_ = agents_[1].stream.pid;
  agents_[1].silent = true;
  Step(0);
  Pass(5 * kSecond);
  for (const int rank : {0, 1}) Kill(agents_[rank]), Pass(kSecond);
  const Hang hang = Ask();
  ASSERT_EQ(hang.findings.size(), 1);
  EXPECT_EQ(hang.findings[0].cause, "stopped");
}

TEST_F(StallTest, TheFirstToBeKilledAfterALongSilenceIsNoCulprit) {
  Train(10, kSecond);
  Pass(15 * kSecond);
  for (const int rank : {1, 0}) Kill(agents_[rank]), Pass(kSecond);
  EXPECT_THAT(Ask().findings, IsEmpty());
  EXPECT_THAT(Ask().warnings, ElementsAre(::testing::HasSubstr("beginning with rank 1")));
}

TEST_F(StallTest, ARankThatFellSilentBeforeAnotherWasStoppedIsARootToo) {
  Train(10, kSecond);
  Step(0);
  Pass(15 * kSecond);
  suspended_ = agents_[0].stream.pid;
  const Hang hang = Ask();
  ASSERT_EQ(hang.findings.size(), 2);
  EXPECT_EQ(hang.findings[1].cause, "never_entered");
  EXPECT_THAT(hang.findings[1].ranks, ElementsAre(1));
}

TEST_F(StallTest, ACrashOnAHostThatWroteItsLastSnapshotLongAgoIsNoProgress) {
  Train(10, kSecond);
  Kill(agents_[1]);
  Step(0);
  Pass(100 * kMillisecond);
  pb::JobSnapshot snapshot = node_->stalls.Snapshot(kAlice, {}).value();
  Pass(20 * kSecond);
  pb::HostSnapshot& later = *snapshot.add_hosts() = node_->stalls.Snapshot(kAlice, {})->hosts(0);
  later.set_wall_ns(snapshot.hosts(0).wall_ns() + 20 * kSecond);
  later.mutable_processes()->RemoveLast();
  snapshot.mutable_hosts(0)->mutable_processes()->DeleteSubrange(0, 1);
  const Hang hang = AnalyseHang(snapshot).value();
  ASSERT_EQ(hang.state, "hung");
  EXPECT_EQ(hang.findings[0].cause, "dead");
}

TEST_F(StallTest, NoNumberOfLaterJobsErasesAStallsEvidence) {
  options_.max_jobs = 50;
  agents_.clear();
  SetUp();
  Train(10, kSecond);
  Step(0);
  Pass(30 * kSecond);
  Judge(true);
  for (ScriptedAgent& agent : agents_) Kill(agent);
  for (int number = 0; number < 120; ++number) {
    ScriptedAgent& agent = Join(absl::StrCat("short", number), 0);
    agent.step = {{.communicator = 1, .function = pb::FUNCTION_ALL_REDUCE}};
    Pass(100 * kMillisecond);
    number % 2 == 0 ? Exit(agent) : Kill(agent);
    Pass(100 * kMillisecond);
    node_->stalls.SaveEvidence();
    if (number == 100) Restart();
  }
  ASSERT_OK_AND_ASSIGN(const pb::JobSnapshot snapshot, node_->stalls.Snapshot(kAlice, Named("job")));
  EXPECT_EQ(AnalyseHang(snapshot)->findings.at(0).cause, "never_entered");
}

}  // namespace
}  // namespace ndtrace
