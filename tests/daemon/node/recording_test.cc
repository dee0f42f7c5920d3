#include <random>

#include "tests/daemon/node/scripted_node.h"

namespace ndtrace {
namespace {

using ::testing::Contains;
using ::testing::HasSubstr;
using RecordingTest = NodeTest;

TEST_F(RecordingTest, EachOfThreeRecordingsHoldsAllThatItsRanksProduced) {
  for (int rank = 0; rank < 3; ++rank) Join("train", rank);
  std::set<uint64_t> ids;
  for (int round = 0; round < 3; ++round) {
    ASSERT_OK_AND_ASSIGN(const pb::HostStart started, Start());
    EXPECT_EQ(started.answered(), agents_.size());
    for (const ScriptedAgent& agent : agents_) EXPECT_GT(agent.produced, 0);
    EXPECT_TRUE(absl::IsAlreadyExists(Start().status()));
    Join("train", agents_.size());
    Pass(kSecond);
    ASSERT_OK_AND_ASSIGN(const PartFiles part, StopAndFetch());
    ids.insert(part.head.manifest().recording());
    for (const ScriptedAgent& agent : agents_) {
      EXPECT_GE(agent.produced, 10);
      EXPECT_EQ(StoredLaunches(part, agent), agent.produced);
    }
    EXPECT_EQ(StateOf(0), pb::PROCESS_STOPPED);
  }
  EXPECT_EQ(ids.size(), 3);
}

TEST_F(RecordingTest, DirectivesAreOnTheAgentsOwnClock) {
  const ScriptedAgent& plain = Join("train", 0);
  ScriptedAgent& shifted = Prepare("train", 1);
  shifted.process.set_time_namespace_offset_ns(77 * kSecond);
  ASSERT_OK(shifted.Connect(*node_));
  ASSERT_OK(Start(60 * kSecond).status());
  EXPECT_EQ(shifted.directive.start_ns() - plain.directive.start_ns(), 77 * kSecond);
  EXPECT_EQ(shifted.directive.stop_ns() - shifted.directive.start_ns(), 60 * kSecond);
  EXPECT_EQ(StopAndFetch()->head.manifest().processes(1).to_host_ns(), -77 * kSecond);
}

TEST_F(RecordingTest, StartAndStopSayWhyRanksAreMissing) {
  Join("train", 0);
  Join("train", 1).cannot_record = "no CUPTI";
  Join("train", 2).silent = true;
  ScriptedAgent& victim = Join("train", 3);
  ASSERT_OK_AND_ASSIGN(const pb::HostStart started, Start());
  EXPECT_EQ(started.answered(), 2);
  ASSERT_EQ(started.failed_size(), 2);
  EXPECT_EQ(started.failed(0).problem(), "no CUPTI");
  EXPECT_THAT(started.failed(1).problem(), HasSubstr("did not answer"));
  Kill(victim);
  ASSERT_OK_AND_ASSIGN(const PartFiles part, StopAndFetch());
  EXPECT_EQ(part.head.manifest().processes(0).problem(), "");
  EXPECT_THAT(part.head.manifest().processes(2).problem(), HasSubstr("never answered"));
  EXPECT_THAT(part.head.manifest().processes(3).problem(), HasSubstr("died"));
  EXPECT_EQ(StoredLaunches(part, victim), victim.produced);
}

TEST_F(RecordingTest, NothingIsLeftIfNoRankAnswers) {
  Join("train", 0).cannot_record = "no CUPTI";
  EXPECT_EQ(Start()->answered(), 0);
  EXPECT_TRUE(std::filesystem::is_empty(folder_.path()));
  EXPECT_TRUE(absl::IsFailedPrecondition(StopAndFetch().status()));
}

TEST_F(RecordingTest, ItEndsAtTheDefaultLimitAndSaysSo) {
  options_.default_duration_ns = 2 * kSecond;
  Restart();
  Join("train", 0);
  ASSERT_OK(Start().status());
  Pass(3 * kSecond);
  EXPECT_FALSE(ListJobs(node_->jobs, kAlice).jobs(0).recording());
  const pb::Manifest manifest = StopAndFetch()->head.manifest();
  EXPECT_EQ(manifest.end_ns() - manifest.begin_ns(), 2 * kSecond);
  EXPECT_THAT(manifest.notes(), Contains(HasSubstr("limit of 2.00 s")));
}

TEST_F(RecordingTest, RecordsThatComeAfterStopGaveUpAreKept) {
  ScriptedAgent& agent = Join("train", 0);
  ASSERT_OK(Start().status());
  agent.silent = true;
  EXPECT_THAT(StopAndFetch()->head.manifest().processes(0).problem(), HasSubstr("in time"));
  agent.silent = false;
  Pass(kSecond);
  ASSERT_OK_AND_ASSIGN(const PartFiles part, PrepareFetch(node_->jobs, kAlice, {}));
  EXPECT_EQ(part.head.manifest().processes(0).problem(), "");
  EXPECT_EQ(StoredLaunches(part, agent), agent.produced);
}

TEST_F(RecordingTest, AgentsThatBeginByThemselvesShareOneRecording) {
  for (int rank = 0; rank < 2; ++rank) {
    ScriptedAgent& agent = JoinRecording("train", rank);
    EXPECT_EQ(agent.directive.recording(), kSelfStarted);
    Pass(kSecond);
    Exit(agent);
    Pass(kSecond);
    EXPECT_FALSE(ListJobs(node_->jobs, kAlice).jobs(0).recording());
  }
  ASSERT_OK_AND_ASSIGN(const PartFiles part, StopAndFetch());
  for (const ScriptedAgent& agent : agents_) EXPECT_EQ(StoredLaunches(part, agent), 11);
}

TEST_F(RecordingTest, ASingleRecordingTakesEveryJobIntoOnePart) {
  options_.single_recording = true;
  Restart();
  Exit(JoinRecording("one", 0));
  Pass(kSecond);
  Exit(JoinRecording("two", 0));
  ASSERT_OK(StopAndFetch().status());
  ASSERT_OK_AND_ASSIGN(const Capture capture, OpenCapture(folder_.path()));
  ASSERT_EQ(capture.parts.size(), 1);
  EXPECT_EQ(capture.parts[0].processes.size(), 2);
}

TEST_F(RecordingTest, RestartsAtRandomTimesLoseNothing) {
  std::mt19937 random(7);
  Join("train", 0);
  ASSERT_OK(Start().status());
  JoinRecording("train", 1);
  for (int round = 0; round < 10; ++round) {
    Pass((1 + random() % 15) * 100 * kMillisecond);
    Restart();
    node_->Tick();
    node_->SaveManifests();
    for (ScriptedAgent& agent : agents_) ASSERT_OK(agent.Connect(*node_));
  }
  ASSERT_OK(StopAndFetch().status());
  Restart();
  ASSERT_OK_AND_ASSIGN(const PartFiles part, PrepareFetch(node_->jobs, kAlice, {}));
  for (const ScriptedAgent& agent : agents_) EXPECT_EQ(StoredLaunches(part, agent), agent.produced);
  EXPECT_THAT(part.head.manifest().notes(), Contains(HasSubstr("restarted")));
  EXPECT_TRUE(absl::IsNotFound(PrepareFetch(node_->jobs, kBob, {}).status()));
}

TEST_F(RecordingTest, WhatCannotBeStoredIsCountedByCause) {
  ScriptedAgent& agent = Join("train", 0);
  ASSERT_OK(Start().status());
  Pass(kSecond);
  pb::Batch malformed = agent.NextBatch(now_);
  malformed.mutable_records()->mutable_launches()->set_time_ns(0, -1);
  ASSERT_OK(agent.Send(*node_, malformed));
  // A folder stands where the next segment should go.
  const std::filesystem::path obstacle =
      SegmentPath(PrepareFetch(node_->jobs, kAlice, {})->files[0].path.parent_path(), agent.process.instance(), 1);
  std::filesystem::create_directory(obstacle);
  ASSERT_OK(agent.Connect(*node_));
  Pass(500 * kMillisecond);
  std::filesystem::remove(obstacle);
  ASSERT_OK_AND_ASSIGN(const PartFiles part, StopAndFetch());
  const pb::Tally& tally = part.head.manifest().processes(0).tallies(0);
  EXPECT_EQ(tally.lost().at("malformed"), 1);
  EXPECT_EQ(tally.lost().at("disk_error"), 5);
  EXPECT_EQ(tally.produced(), StoredLaunches(part, agent) + 6);
  Restart();
  EXPECT_EQ(Status(kAlice, {})->processes(0).lost_records(), 6);
}

TEST_F(RecordingTest, ABatchSentTwiceIsStoredOnce) {
  ScriptedAgent& agent = Join("train", 0);
  ASSERT_OK(Start().status());
  const pb::Batch batch = agent.NextBatch(now_);
  ASSERT_OK(agent.Send(*node_, batch));
  --agent.sequence;
  ASSERT_OK(agent.Send(*node_, batch));
  ASSERT_OK_AND_ASSIGN(const PartFiles part, StopAndFetch());
  EXPECT_EQ(StoredLaunches(part, agent), agent.produced);
}

TEST_F(RecordingTest, FetchBringsTheChosenRanksOrAllIfDigestsFail) {
  absl::Status digested;
  options_.write_digests = [&](const std::filesystem::path& /*part*/) { return digested; };
  Restart();
  Join("train", 0);
  const ScriptedAgent& chosen = Join("train", 1);
  ASSERT_OK(Start().status());
  Pass(kSecond);
  pb::FetchRequest request;
  request.add_ranks(1);
  ASSERT_OK_AND_ASSIGN(const PartFiles part, PrepareFetch(node_->jobs, kAlice, request));
  EXPECT_EQ(part.files.size(), 1);
  EXPECT_EQ(StoredLaunches(part, chosen), chosen.produced);
  digested = absl::InternalError("planted");
  EXPECT_EQ(PrepareFetch(node_->jobs, kAlice, request)->files.size(), 2);
  request.set_ranks(0, 5);
  EXPECT_TRUE(absl::IsNotFound(PrepareFetch(node_->jobs, kAlice, request).status()));
}

}  // namespace
}  // namespace ndtrace
