#include "base/unix_socket.h"
#include "daemon/server/duration.h"
#include "daemon/server/listener.h"
#include "tests/daemon/server/scripted_host.h"

namespace ndtrace {
namespace {

using JobsTest = HostTest;

TEST_F(JobsTest, UsersReachOnlyTheirOwnJobs) {
  const ScriptedAgent& agent = Join("../train", 0);
  ASSERT_OK(Start().status());
  pb::FetchRequest by_id;
  by_id.set_recording(agent.status.recording());
  EXPECT_EQ(host_->Jobs(kBob).jobs_size(), 0);
  EXPECT_TRUE(absl::IsNotFound(host_->Status(kBob, Named("../train")).status()));
  EXPECT_TRUE(absl::IsNotFound(host_->Stop(kBob, Named("../train"), now_).status()));
  EXPECT_TRUE(absl::IsNotFound(host_->Fetch(kBob, by_id).status()));

  ScriptedAgent& other = Prepare("../train", 0, kBob);
  other.process.set_instance(agent.process.instance());
  EXPECT_TRUE(absl::IsPermissionDenied(other.Connect(*host_)));
  Join("../train", 0, kBob);
  const Caller admin{.uid = 0, .admin = true};
  EXPECT_EQ(host_->Jobs(admin).jobs_size(), 2);
  EXPECT_TRUE(absl::IsFailedPrecondition(host_->Status(admin, Named("../train")).status()));
  ASSERT_OK(host_->Fetch(admin, by_id).status());
}

TEST_F(JobsTest, ARestartIsANewAttemptAndADuplicateRankIsNot) {
  Join("train", 0);
  Join("train", 0);
  EXPECT_THAT(host_->Jobs(kAlice).jobs(0).ranks(), ::testing::ElementsAre(0, 0));
  for (ScriptedAgent& agent : agents_) Kill(agent);
  Kill(Join("train", 0));
  EXPECT_EQ(host_->Status(kAlice, Named("train"))->job().attempt(), 1);
  ScriptedAgent& relaunched = Prepare("train", 0);
  relaunched.process.set_attempt(1);
  ASSERT_OK(relaunched.Connect(*host_));
  EXPECT_EQ(host_->Status(kAlice, Named("train"))->job().attempt(), 2);
}

TEST_F(JobsTest, LifeGoesByPidAndHeartbeatsAndNotByTheStream) {
  ScriptedAgent& agent = Join("train", 0);
  Exit(Join("train", 1));
  agent.silent = true;
  host_->Close(agent.stream);
  Pass(30 * kSecond);
  EXPECT_EQ(StateOf(0), pb::PROCESS_UNRESPONSIVE);
  EXPECT_EQ(StateOf(1), pb::PROCESS_EXITED);
  ASSERT_OK(agent.Connect(*host_));
  EXPECT_EQ(StateOf(0), pb::PROCESS_WATCHING);
  gone_.insert(agent.stream.pid);  // A forked child holds the stream open.
  Pass(2 * kSecond);
  EXPECT_EQ(StateOf(0), pb::PROCESS_DEAD);
}

TEST_F(JobsTest, TheJobMustBeNamedOnlyIfSeveralAreAlive) {
  ScriptedAgent& first = Join("one", 0);
  Join("two", 0);
  EXPECT_TRUE(absl::IsFailedPrecondition(host_->Status(kAlice, {}).status()));
  Exit(first);
  EXPECT_EQ(host_->Status(kAlice, {})->job().name(), "two");
}

TEST_F(JobsTest, AProcessMayLearnItsJobAndRankLate) {
  ScriptedAgent& agent = Join("unknown", 0);
  agent.process.set_job("train");
  agent.process.set_rank(4);
  ASSERT_OK(agent.Connect(*host_));
  Pass(kSecond);
  ASSERT_EQ(host_->Jobs(kAlice).jobs_size(), 1);
  EXPECT_EQ(host_->Status(kAlice, Named("train"))->processes(0).rank(), 4);
}

TEST_F(JobsTest, OneUsersProcessesAreBoundedAndEndedOnesMakeRoom) {
  options_.max_processes = 2;
  options_.max_ended_ledgers = 1;
  Restart();
  ScriptedAgent& first = Join("one", 0);
  ScriptedAgent& second = Join("two", 0);
  ScriptedAgent& third = Prepare("three", 0);
  EXPECT_TRUE(absl::IsResourceExhausted(third.Connect(*host_)));
  Join("other", 0, kBob);
  Exit(first);
  ASSERT_OK(third.Connect(*host_));
  Exit(second);
  Exit(third);
  Pass(kSecond);
  ASSERT_EQ(host_->Jobs(kAlice).jobs_size(), 1);
  EXPECT_EQ(host_->Jobs(kAlice).jobs(0).name(), "three");
}

TEST(Listener, BoundsAUsersOpenConnections) {
  const TempFolder folder;
  const std::filesystem::path path = folder.path() / "socket";
  ASSERT_OK(Listener::Create(path, 1).status());  // Leaves a stale socket.
  ASSERT_OK_AND_ASSIGN(Listener listener, Listener::Create(path, 1));
  const std::array<absl::StatusOr<Fd>, 3> clients = {ConnectUnix(path), ConnectUnix(path), ConnectUnix(path)};
  {
    ASSERT_OK_AND_ASSIGN(const Fd first, listener.Accept());
    EXPECT_EQ(ReadPeerCredentials(first.get())->pid, getpid());
    EXPECT_FALSE(listener.Accept()->valid());
  }
  EXPECT_TRUE(listener.Accept()->valid());
}

TEST(System, AFolderIsClaimedOnceAndALiveProcessHasAStartTime) {
  const TempFolder folder;
  ASSERT_OK_AND_ASSIGN(const Fd lock, ClaimFolder(folder.path() / "state", 0700));
  EXPECT_EQ(std::filesystem::status(folder.path() / "state").permissions(), std::filesystem::perms::owner_all);
  EXPECT_TRUE(absl::IsAlreadyExists(ClaimFolder(folder.path() / "state", 0700).status()));
  EXPECT_NE(ProcessStartTicks(getpid()), 0);
  EXPECT_EQ(ProcessStartTicks(0), 0);
}

TEST(Duration, NeedsAUnitAndABound) {
  EXPECT_EQ(*ParseDurationNs("1m30s"), 90 * kSecond);
  EXPECT_EQ(*ParseDurationNs("2 min"), 120 * kSecond);
  for (const char* text : {"", "30", "0", "-1s", "inf", "9999999999h"})
    EXPECT_FALSE(ParseDurationNs(text).ok()) << text;
}

}  // namespace
}  // namespace ndtrace
