#include <fstream>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "daemon/cluster/job_events.h"
#include "daemon/node/history/events.h"
#include "daemon/node/history/health_counter.h"
#include "daemon/node/history/merge.h"
#include "daemon/output/history_render.h"
#include "tests/daemon/node/scripted_node.h"

namespace ndtrace {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

// Its other host is an older daemon, which answers a call that it does not know with nothing but its name.
class OlderPeer : public PeerLinks {
  void Ask(const std::vector<HostPort>& endpoints, int64_t /*timeout_ns*/,
           const std::function<pb::PeerRequest(size_t)>& /*make*/,
           const std::function<void(size_t, absl::StatusOr<pb::PeerReply>)>& take) override {
    pb::PeerReply reply;
    reply.set_host("older");
    for (size_t index = 0; index < endpoints.size(); ++index) take(index, reply);
  }
  void Fetch(const std::vector<HostPort>& /*endpoints*/, int64_t /*timeout_ns*/, const pb::PeerRequest& /*request*/,
             const std::function<bool(size_t, pb::FetchChunk&)>& /*take*/,
             const std::function<void(size_t, const absl::Status&)>& /*end*/) override {}
};

class HistoryTest : public NodeTest {
 protected:
  void SetUp() override {
    options_.history.max_bytes = 1 << 20;
    Reopen();
  }

  void Reopen() {
    Restart();
    responder_.emplace(*node_);
    events_.emplace(*node_, make_coordinator_);
    while (!node_->history.Query(kAlice, {}).warnings().empty()) continue;  // Until the database is open.
  }

  // All agents make a step every so many tenths of a second.
  void Train(int tenths, int steps) {
    for (int i = 0; i < tenths * steps; ++i) {
      for (ScriptedAgent& agent : agents_) {
        agent.step.assign(i % tenths == 0, {.communicator = 1, .function = pb::FUNCTION_ALL_REDUCE, .bytes = 4096});
      }
      Pass(100 * kMillisecond);
      node_->history.Poll();
      events_->Poll();
    }
  }

  static pb::HistoryRequest LastDay() {
    pb::HistoryRequest request;
    request.set_since_ns(86'400 * kSecond);
    return request;
  }

  pb::HistoryReply Ask(const Caller& caller = kAlice) {
    return make_coordinator_(caller).JobHistory(LastDay()).value();
  }

  std::vector<pb::Event::Kind> EventKinds() {
    std::vector<pb::Event::Kind> kinds;
    for (const pb::HistoryReply reply = Ask(); const pb::Event& event : reply.jobs(0).events()) {
      kinds.push_back(event.kind());
    }
    return kinds;
  }

  PeerOptions peers_;
  std::optional<Responder> responder_;
  const CoordinatorFactory make_coordinator_ = [this](const Caller& caller) {
    return Coordinator(*responder_, peers_, std::make_unique<OlderPeer>(), caller);
  };
  std::optional<JobEvents> events_;
};

TEST_F(HistoryTest, ASlowdownIsOneEventUntilItWorsensOrEndsAlsoAcrossARestart) {
  ScriptedAgent& agent = Join("train", 0);
  Train(2, 40);
  EXPECT_THAT(EventKinds(), ElementsAre());
  Train(3, 300);  // Long enough for the detector to take the slower pace for the usual one.
  EXPECT_THAT(EventKinds(), ElementsAre(pb::Event::SLOWDOWN));
  Train(6, 15);
  Reopen();
  ASSERT_OK(agent.Connect(*node_));
  Train(6, 20);
  EXPECT_THAT(EventKinds(), ElementsAre(pb::Event::SLOWDOWN, pb::Event::SLOWDOWN));
  Train(2, 20);
  EXPECT_THAT(EventKinds(), ElementsAre(pb::Event::SLOWDOWN, pb::Event::SLOWDOWN, pb::Event::RECOVERY));

  const pb::HistoryReply reply = Ask();
  ASSERT_EQ(reply.jobs_size(), 1);
  EXPECT_EQ(reply.jobs(0).events(1).summary(), "Step time rose by 200%, from 200 ms to 600 ms.");
  const auto& points_us = reply.jobs(0).steps().step_us();
  EXPECT_LT(points_us.size(), kMaxStepPoints);
  EXPECT_EQ(points_us[0], 200'000);
  EXPECT_EQ(std::ranges::max(points_us), 600'000);
}

TEST_F(HistoryTest, AStallIsAnnouncedOnceAndEndsWithWholeSteps) {
  Join("train", 0);
  Train(2, 10);
  const Hang hang{.findings = {{.ranks = {GlobalRank{0}}, .roots = {{.rank = GlobalRank{0}, .host = "node"}}}}};
  EXPECT_TRUE(AnnounceEvent(*node_, make_coordinator_, SelectorOf({kAlice.uid, "train"}), StallEvent(hang)));
  EXPECT_FALSE(AnnounceEvent(*node_, make_coordinator_, SelectorOf({kAlice.uid, "train"}), StallEvent(hang)));
  Train(2, 1);
  EXPECT_THAT(EventKinds(), ElementsAre(pb::Event::STALL));
  Train(2, 2);
  EXPECT_THAT(EventKinds(), ElementsAre(pb::Event::STALL, pb::Event::RECOVERY));
}

TEST_F(HistoryTest, AStallThatAnotherDaemonFoundButNeverAnnouncedIsAnnounced) {
  for (const int rank : {0, 1}) {
    pb::Batch batch;
    pb::Communicator& communicator = *batch.mutable_records()->mutable_meta()->add_communicators();
    communicator.set_id(1);
    communicator.set_hash(1);
    communicator.set_rank(rank);
    communicator.set_size(2);
    std::vector<Operation> operations;
    for (uint64_t sequence = 0; sequence < 3 - rank; ++sequence) {
      operations.push_back({.communicator = 1, .function = pb::FUNCTION_ALL_REDUCE, .sequence = sequence, .bytes = 4});
    }
    EncodeRows(operations, *batch.mutable_records()->mutable_ledger()->mutable_operations());
    ASSERT_OK(Join("train", rank).Send(*node_, batch));
  }
  Pass(5 * kSecond);
  pb::PeerVerdict verdict;
  verdict.set_stalled(true);
  ASSERT_OK(node_->stalls.ApplyVerdict(kAlice, verdict));
  events_->Poll();
  EXPECT_THAT(EventKinds(), ElementsAre());
  Pass(20 * kSecond);
  events_->Poll();
  ASSERT_THAT(EventKinds(), ElementsAre(pb::Event::STALL));
  EXPECT_EQ(Ask().jobs(0).events(0).culprits(0).rank(), 1);
}

TEST_F(HistoryTest, EndsAreToldApartAndUsersSeeOnlyTheirOwn) {
  for (const char* name : {"finished", "killed", "crashed", "unknown"}) {
    for (const int rank : {0, 1}) Join(name, rank);
  }
  Join("bob's", 0, kBob);
  Train(1, 5);
  for (const int index : {0, 1, 5}) Exit(agents_[index]);
  for (const int index : {2, 3, 4}) Kill(agents_[index]);
  Train(1, 5);
  Reopen();
  std::map<std::string, pb::JobRecord::Outcome> outcomes;
  for (const pb::HistoryReply reply = Ask(); const pb::JobRecord& job : reply.jobs())
    outcomes[job.name()] = job.outcome();
  EXPECT_EQ(outcomes, (decltype(outcomes){{"finished", pb::JobRecord::FINISHED},
                                          {"killed", pb::JobRecord::KILLED},
                                          {"crashed", pb::JobRecord::CRASHED},
                                          {"unknown", pb::JobRecord::UNKNOWN}}));
  EXPECT_EQ(Ask(kBob).jobs_size(), 1);
  EXPECT_EQ(Ask({.admin = true}).jobs_size(), 5);
  pb::HistoryRequest of_alice = LastDay();
  of_alice.set_uid(kAlice.uid);
  of_alice.set_most_jobs(10);
  EXPECT_TRUE(absl::IsPermissionDenied(make_coordinator_(kBob).JobHistory(of_alice).status()));
  EXPECT_EQ(node_->history.Query(kBob, of_alice).jobs_size(), 0);
}

TEST_F(HistoryTest, AnOlderDaemonIsAHostThatCouldNotAnswer) {
  Join("train", 0).process.set_world_size(2);
  ASSERT_OK(agents_[0].Connect(*node_));
  Train(1, 5);
  Exit(agents_[0]);
  peers_.hosts = {"127.0.0.2"};
  const pb::HistoryReply history = Ask();
  EXPECT_EQ(history.jobs(0).outcome(), pb::JobRecord::UNKNOWN);
  EXPECT_THAT(RenderText(history, true), HasSubstr("There is no record of rank 1"));
  const std::string health = RenderText(make_coordinator_(kAlice).Health(LastDay()).value());
  EXPECT_THAT(health, HasSubstr("on 1 of 2 hosts"));
  for (const std::string& text : {RenderText(history, true), health}) {
    EXPECT_THAT(text, HasSubstr("Host older could not answer: its ndtraced is too old"));
  }
}

TEST_F(HistoryTest, AHardwareEventReachesTheJobOnThatGpuTheHealthAndTheCommand) {
  const std::filesystem::path events = folder_.path() / "events";
  options_.history.command = "cat >> " + events.string();
  Reopen();
  for (const char* gpu : {"GPU-a", "GPU-b"}) {
    pb::Batch batch;
    batch.mutable_records()->mutable_meta()->add_devices()->set_uuid(gpu);
    ASSERT_OK(Join(absl::StrCat("on ", gpu), 3).Send(*node_, batch));
  }
  Train(1, 5);
  pb::HardwareEvent event;
  event.set_wall_ns(absl::GetCurrentTimeNanos());
  event.set_kind("xid");
  event.set_xid(79);
  event.set_text("Xid 79");
  event.mutable_gpu()->set_uuid("GPU-b");
  node_->hardware_events.Publish(event);
  while (node_->history.Metrics().commands_succeeded == 0) absl::SleepFor(absl::Milliseconds(1));
  Reopen();

  for (const pb::HistoryReply reply = Ask(); const pb::JobRecord& job : reply.jobs()) {
    EXPECT_EQ(job.events_size(), job.name() == "on GPU-b" ? 1 : 0);
  }
  const pb::HealthReply health = make_coordinator_(kBob).Health(LastDay()).value();
  EXPECT_EQ(health.hosts(0).whole().jobs(), 2);
  EXPECT_EQ(health.hosts(0).gpus(0).gpu(), "GPU-b");
  EXPECT_EQ(health.hosts(0).gpus(0).hardware_events(), 1);
  EXPECT_THAT(RenderText(health), HasSubstr("GPU 0 of node: Xid 79."));
  EXPECT_THAT(RenderJson(health), ::testing::Not(HasSubstr("on GPU")));
  std::ifstream file(events);
  EXPECT_THAT(std::string(std::istreambuf_iterator<char>(file), {}),
              HasSubstr(R"("culprits":[{"rank":3,"host":"node","gpu":"GPU-b"}],"xid":79,"job":"on GPU-b")"));
}

TEST(MergeTest, AttemptsAreJoinedByTimeAndRanksHoweverHostsNumberThem) {
  pb::HistoryReply reply;
  const auto add = [&](const char* host, int rank, uint32_t attempt, int start_s, int end_s) {
    reply.add_hosts()->set_host(host);
    pb::JobRecord& part = *reply.mutable_hosts()->rbegin()->add_jobs();
    part.set_attempt(attempt);
    part.set_world_size(2);
    part.add_ranks()->set_rank(rank);
    part.mutable_condition()->set_start_wall_ns(start_s * kSecond);
    part.mutable_condition()->set_end_wall_ns(end_s * kSecond);
    part.set_seen_wall_ns(end_s * kSecond);
  };
  add("a", 0, 0, 100, 200);
  add("b", 1, 0, 101, 200);
  add("c", 1, 0, 201, 300);  // It has replaced b.
  add("a", 0, 1, 202, 301);
  std::vector<std::string> found;
  for (const pb::JobRecord& job : MergeJobRecords(*reply.mutable_hosts())) {
    found.push_back(absl::StrCat(job.attempt(), job.hosts(0), job.hosts(1), job.condition().end_wall_ns() / kSecond));
  }
  EXPECT_THAT(found, ElementsAre("0ab200", "1ac301"));
}

TEST(HealthOrderTest, FortyOfFiftyIsWorseThanOneOfOneAndThatThanOneOfFifty) {
  const auto counts = [](int culprit, int jobs) {
    pb::HealthCounts result;
    result.set_culprit(culprit);
    result.set_jobs(jobs);
    return result;
  };
  EXPECT_TRUE(IsLessHealthy(counts(40, 50), counts(1, 1)));
  EXPECT_TRUE(IsLessHealthy(counts(1, 1), counts(1, 50)));
  EXPECT_TRUE(IsLessHealthy(counts(1, 50), counts(0, 0)));
}

TEST(EventsTest, AFloodOfHardwareEventsKeepsTheRecordSmallAndItsStall) {
  pb::JobRecord record;
  for (int i = 0; i < 1000; ++i) AddEvent(i == 500 ? StallEvent({}) : DeviceEvent({}, "node"), record);
  EXPECT_EQ(record.events_size(), kMaxEventsOfAJob);
  EXPECT_EQ(record.omitted_events(), 1000 - kMaxEventsOfAJob);
  EXPECT_EQ(std::ranges::count(record.events(), pb::Event::STALL, &pb::Event::kind), 1);
}

}  // namespace
}  // namespace ndtrace
