#include "tests/daemon/node/scripted_node.h"

namespace ndtrace {
namespace {

using JobsTest = NodeTest;

TEST_F(JobsTest, UsersReachOnlyTheirOwnJobs) {
  const ScriptedAgent& agent = Join("../train", 0);
  ASSERT_OK(Start().status());
  pb::FetchRequest by_id;
  by_id.set_recording(agent.status.recording());
  EXPECT_EQ(ListJobs(node_->jobs, kBob).jobs_size(), 0);
  EXPECT_TRUE(absl::IsNotFound(Status(kBob, Named("../train")).status()));
  EXPECT_TRUE(absl::IsNotFound(node_->recordings.Stop(kBob, Named("../train"), Now()).status()));
  EXPECT_TRUE(absl::IsNotFound(PrepareFetch(node_->jobs, kBob, by_id).status()));

  ScriptedAgent& other = Prepare("../train", 0, kBob);
  other.process.set_instance(agent.process.instance());
  EXPECT_TRUE(absl::IsPermissionDenied(other.Connect(*node_)));
  Join("../train", 0, kBob);
  const Caller admin{.uid = 0, .admin = true};
  EXPECT_EQ(ListJobs(node_->jobs, admin).jobs_size(), 2);
  EXPECT_TRUE(absl::IsFailedPrecondition(Status(admin, Named("../train")).status()));
  ASSERT_OK(PrepareFetch(node_->jobs, admin, by_id).status());
}

TEST_F(JobsTest, ARestartIsANewAttemptAndADuplicateRankIsNot) {
  Join("train", 0);
  Join("train", 0);
  EXPECT_THAT(ListJobs(node_->jobs, kAlice).jobs(0).ranks(), ::testing::ElementsAre(0, 0));
  for (ScriptedAgent& agent : agents_) Kill(agent);
  Kill(Join("train", 0));
  EXPECT_EQ(Status(kAlice, Named("train"))->job().attempt(), 1);
  ScriptedAgent& relaunched = Prepare("train", 0);
  relaunched.process.set_attempt(1);
  ASSERT_OK(relaunched.Connect(*node_));
  EXPECT_EQ(Status(kAlice, Named("train"))->job().attempt(), 2);
}

TEST_F(JobsTest, LifeGoesByPidAndHeartbeatsAndNotByTheStream) {
  ScriptedAgent& agent = Join("train", 0);
  Exit(Join("train", 1));
  agent.silent = true;
  node_->ingest.Close(agent.stream);
  Pass(30 * kSecond);
  EXPECT_EQ(StateOf(0), pb::PROCESS_UNRESPONSIVE);
  EXPECT_EQ(StateOf(1), pb::PROCESS_EXITED);
  ASSERT_OK(agent.Connect(*node_));
  EXPECT_EQ(StateOf(0), pb::PROCESS_WATCHING);
  gone_.insert(agent.stream.pid);  // A forked child holds the stream open.
  Pass(2 * kSecond);
  EXPECT_EQ(StateOf(0), pb::PROCESS_DEAD);
}

TEST_F(JobsTest, TheJobMustBeNamedOnlyIfSeveralAreAlive) {
  ScriptedAgent& first = Join("one", 0);
  Join("two", 0);
  EXPECT_TRUE(absl::IsFailedPrecondition(Status(kAlice, {}).status()));
  Exit(first);
  EXPECT_EQ(Status(kAlice, {})->job().name(), "two");
}

TEST_F(JobsTest, AProcessMayLearnItsJobAndRankLate) {
  ScriptedAgent& agent = Join("unknown", 0);
  agent.process.set_job("train");
  agent.process.set_rank(4);
  ASSERT_OK(agent.Connect(*node_));
  Pass(kSecond);
  ASSERT_EQ(ListJobs(node_->jobs, kAlice).jobs_size(), 1);
  EXPECT_EQ(Status(kAlice, Named("train"))->processes(0).rank(), 4);
}

TEST_F(JobsTest, OneUsersProcessesAreBoundedAndEndedOnesMakeRoom) {
  options_.max_processes = 2;
  options_.max_ended_ledgers = 1;
  Restart();
  ScriptedAgent& first = Join("one", 0);
  ScriptedAgent& second = Join("two", 0);
  ScriptedAgent& third = Prepare("three", 0);
  EXPECT_TRUE(absl::IsResourceExhausted(third.Connect(*node_)));
  Join("other", 0, kBob);
  Exit(first);
  ASSERT_OK(third.Connect(*node_));
  Exit(second);
  Exit(third);
  Pass(kSecond);
  ASSERT_EQ(ListJobs(node_->jobs, kAlice).jobs_size(), 1);
  EXPECT_EQ(ListJobs(node_->jobs, kAlice).jobs(0).name(), "three");
}

}  // namespace
}  // namespace ndtrace
