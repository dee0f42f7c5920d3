// One user's recordings and processes never crowd out another's.

#include <malloc.h>

#include <random>

#include "tests/daemon/node/scripted_node.h"

namespace ndtrace {
namespace {

class LimitsTest : public NodeTest {
 protected:
  void Limit(DiskLimits limits) {
    options_.disk = limits;
    Restart();
  }

  // About 0.5 MB that do not compress.
  void Flood(ScriptedAgent& agent) {
    std::vector<Launch> launches(60'000);
    for (Launch& launch : launches) launch.time_ns = random_() >> 4;
    pb::Batch batch;
    batch.set_recording(agent.status.recording());
    EncodeRows(launches, *batch.mutable_records()->mutable_launches());
    pb::Tally& tally = *batch.mutable_records()->mutable_meta()->add_tallies();
    tally.set_kind(pb::RECORD_LAUNCH);
    tally.set_produced(agent.produced += launches.size());
    EXPECT_EQ(agent.Send(*node_, batch), absl::OkStatus());
  }

  void Wait(int64_t duration_ns) {
    now_ += duration_ns;
    Pass(kSecond);
  }

  int Recordings() const { return std::distance(std::filesystem::directory_iterator(folder_.path()), {}); }

  std::mt19937_64 random_{3};
};

TEST_F(LimitsTest, AFloodEndsAtTheQuotaWithItsLossCountedAndOthersRecordOn) {
  Limit({.user_bytes = 2 << 20});
  ScriptedAgent& flooder = Join("flood", 0);
  ScriptedAgent& neighbour = Join("other", 0, kBob);
  ASSERT_OK(Start().status());
  ASSERT_OK(Drive([&] { return node_->recordings.Start(kBob, {}, {RandomId(), Now() + kLeadNs}); }).status());
  for (int i = 0; i < 10; ++i) Flood(flooder);
  Pass(kSecond);
  EXPECT_EQ(flooder.status.state(), pb::AGENT_STOPPED);
  EXPECT_EQ(neighbour.status.state(), pb::AGENT_RECORDING);

  ASSERT_OK_AND_ASSIGN(const PartFiles part, StopAndFetch());
  EXPECT_THAT(part.head.manifest().notes(), ::testing::Contains(::testing::HasSubstr("--user-quota-mib")));
  const pb::Tally& tally = part.head.manifest().processes(0).tallies(0);
  EXPECT_EQ(tally.produced(), StoredLaunches(part, flooder) + tally.lost().at("disk_quota"));
  EXPECT_LT(std::filesystem::file_size(part.files.at(0).path), 3 << 20);

  // It has only just been fetched, so it stays for now.
  EXPECT_TRUE(absl::IsResourceExhausted(Start().status()));
  Wait(60 * kSecond);
  ASSERT_OK(Start().status());
  EXPECT_FALSE(std::filesystem::exists(part.files.at(0).path));
  EXPECT_EQ(Recordings(), 2);
}

TEST_F(LimitsTest, OldRecordingsGoEvenAfterARestart) {
  Limit({.age_ns = 3600 * kSecond});
  ScriptedAgent& agent = Join("job", 0);
  ASSERT_OK(Start().status());
  ASSERT_OK(StopAndFetch().status());
  Exit(agent);
  Restart();
  Wait(3500 * kSecond);
  EXPECT_EQ(Recordings(), 1);
  Wait(200 * kSecond);
  EXPECT_EQ(Recordings(), 0);
  EXPECT_FALSE(PrepareFetch(node_->jobs, kAlice, {}).ok());
}

TEST_F(LimitsTest, ANearlyFullDiskRefusesToStartAndSaysWhy) {
  Limit({.free_bytes = DiskLimits::kNone / 2});
  Join("job", 0);
  EXPECT_THAT(Start().status().ToString(), ::testing::HasSubstr("--min-free-mib"));
  EXPECT_EQ(Recordings(), 0);
}

TEST_F(LimitsTest, AUsersNamesCannotFillTheDaemonsMemory) {
  options_.max_memory_bytes = 1 << 20;
  Restart();
  pb::Batch names;
  names.mutable_records()->mutable_meta()->set_first_name(1);
  for (int i = 0; i < 80; ++i) names.mutable_records()->mutable_meta()->add_names(std::string(16'000, 'a'));
  ScriptedAgent& hoarder = Join("job", 0);
  ASSERT_OK(hoarder.Send(*node_, names));
  EXPECT_TRUE(absl::IsResourceExhausted(hoarder.Send(*node_, names)));
  EXPECT_TRUE(absl::IsResourceExhausted(Prepare("job", 1).Connect(*node_)));
  Join("job", 0, kBob);

  Kill(hoarder);
  node_->Tick();
  Join("job", 2);
}

TEST_F(LimitsTest, AUsersLedgersCannotFillTheDaemonsMemory) {
  options_.max_memory_bytes = 256 << 10;
  Restart();
  ScriptedAgent& agent = Join("job", 0);
  agent.step.assign(2000, {.communicator = 1, .function = pb::FUNCTION_ALL_REDUCE, .bytes = 4096});
  absl::Status status;
  for (int i = 0; i < 50 && status.ok(); ++i) status = agent.Send(*node_, agent.NextBatch(now_));
  EXPECT_TRUE(absl::IsResourceExhausted(status));
}

TEST(ProcessData, CountsNoLessMemoryThanItTakes) {
  const auto heap_bytes = [] {
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"  // glibc 2.28 has no mallinfo2.
    const struct mallinfo heap = mallinfo();
#pragma GCC diagnostic pop
    return int64_t{heap.uordblks} + heap.hblkhd;
  };
  std::vector<pb::Batch> batches(6);
  const auto meta = [&](int index) { return batches[index].mutable_records()->mutable_meta(); };
  std::vector<Operation> steps, channels;
  meta(0)->set_first_name(1);
  for (uint32_t i = 0; i < 5000; ++i) {
    meta(0)->add_names(std::string(17, 'a'));
    meta(1)->mutable_process()->add_settings()->set_name("A");
    meta(2)->add_threads()->set_id(i);
    meta(2)->mutable_threads(i)->set_name(std::string(300, 'a'));
    meta(3)->add_communicators()->set_id(i);
    meta(3)->mutable_communicators(i)->set_name(std::string(500, 'a'));
    steps.push_back({.function = pb::FUNCTION_ALL_REDUCE, .sequence = i, .bytes = 4096 + i % 1000});
    channels.push_back({.communicator = i});
  }
  EncodeRows(steps, *batches[4].mutable_records()->mutable_ledger()->mutable_operations());
  EncodeRows(channels, *batches[5].mutable_records()->mutable_ledger()->mutable_operations());
  for (pb::Batch& batch : batches) {
    batch.set_sequence(1);
    auto data = std::make_unique<ProcessData>();
    const size_t counted = data->Append(0, batch, nullptr, {}).value().ledger.memory_bytes;
    const int64_t with_data = heap_bytes();
    data.reset();
    EXPECT_LE(with_data - heap_bytes(), static_cast<int64_t>(counted));
  }
}

TEST_F(LimitsTest, OnlyAJobsLatestSamplesAreKept) {
  options_.max_samples = 2;
  Restart();
  Join("job", 0);
  pb::StartRequest request;
  request.set_steps(1);
  request.set_every_ns(60 * kSecond);
  for (int sample = 0; sample < 6; ++sample, request.set_automatic("a sample is due")) {
    ASSERT_OK(Drive([&] { return node_->recordings.Start(kAlice, request, {RandomId(), Now() + kLeadNs}); }).status());
    ASSERT_OK(Drive([&] { return node_->recordings.Stop(kAlice, {}, Now(), 0, /*sampling_goes_on=*/true); }).status());
    Wait(700 * kSecond);
  }
  // The first is the user's own.
  EXPECT_EQ(Recordings(), 3);

  // A sample that was on its way does not undo the user's `stop`.
  ASSERT_OK(StopAndFetch().status());
  EXPECT_TRUE(absl::IsAlreadyExists(node_->recordings.Start(kAlice, request, {RandomId(), Now()}).status()));
}

TEST(DiskBudget, RemovesNoMoreThanItMustAndNeverWhatIsInUse) {
  for (uint64_t seed = 1; seed <= 300; ++seed) {
    std::mt19937_64 random(seed);
    const DiskLimits limits{.user_bytes = 300, .total_bytes = 700, .free_bytes = 50, .age_ns = 90};
    std::vector<DiskUse> uses(random() % 30);
    for (DiskUse& use : uses) {
      use = {static_cast<uid_t>(random() % 4), static_cast<int64_t>(1 + random() % 100),
             static_cast<int64_t>(random() % 100), random() % 8 == 0, random() % 8 == 0};
    }
    const int64_t free_bytes = random() % 500;
    DiskBudget budget(limits);
    const std::vector<size_t> removed = budget.ChooseRemovals(uses, free_bytes, std::nullopt);
    const bool writing = std::ranges::count(uses, true, &DiskUse::running) > 0;
    for (size_t index = 0; index < uses.size(); ++index) {
      const DiskUse& use = uses[index];
      const bool gone = std::ranges::count(removed, index) > 0;
      if (use.running || use.spared) {
        EXPECT_FALSE(gone) << seed;
        continue;
      }
      EXPECT_TRUE(use.age_ns > limits.age_ns ? gone : writing || !gone) << seed;
      for (const DiskUse& other : uses) {
        // While a user has something to give up, none of their recordings is short of room.
        EXPECT_FALSE(!gone && other.running && other.uid == use.uid && !budget.Shortage(use.uid).empty()) << seed;
      }
      for (const size_t other : removed) {
        EXPECT_FALSE(!gone && uses[other].uid == use.uid && uses[other].age_ns < use.age_ns) << seed;
      }
    }
  }
}

TEST(DiskBudget, TheLargestUserGivesWayFirst) {
  const std::vector<DiskUse> uses = {{1, 10, 50}, {2, 60, 10}, {2, 40, 20}, {3, 5, 0, true}};
  EXPECT_THAT(DiskBudget({.total_bytes = 100}).ChooseRemovals(uses, 1000, std::nullopt), ::testing::ElementsAre(2));
}

}  // namespace
}  // namespace ndtrace
