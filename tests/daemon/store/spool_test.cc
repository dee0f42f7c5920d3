#include "daemon/store/spool.h"

#include <random>

#include "base/limits.h"
#include "daemon/store/capture.h"
#include "daemon/store/process_reader.h"
#include "tests/support/test_util.h"

namespace ndtrace {
namespace {

TEST(Spool, EverySegmentDecodesAloneAndNoRecordIsLost) {
  const TempFolder folder;
  std::mt19937 random(6);
  Definitions definitions;
  Spool spool(folder.path(), definitions, {.segment_bytes = 1000});
  std::vector<int64_t> sent;
  for (uint32_t name = 1; name <= 60; ++name) {
    pb::Records records;
    records.mutable_meta()->mutable_process()->set_instance(9);
    records.mutable_meta()->set_first_name(name);
    records.mutable_meta()->add_names(absl::StrCat("kernel", name));
    std::vector<Activity> rows(random() % 10);
    for (Activity& row : rows) {
      row.start = sent.emplace_back(random());
      row.name = 1 + random() % name;
    }
    EncodeRows(rows, *records.mutable_device()->mutable_activities());
    ASSERT_OK(definitions.Merge(records.meta()));
    ASSERT_OK(spool.Append(records, 0));
  }

  ASSERT_OK_AND_ASSIGN(const std::vector<ProcessFiles> processes, ListProcesses(folder.path()));
  ASSERT_EQ(processes.size(), 1);
  EXPECT_GT(processes[0].segments.size(), 3);
  EXPECT_EQ(processes[0].segment_bytes, spool.bytes());
  std::vector<int64_t> found;
  for (const auto& segment : processes[0].segments) {
    ASSERT_OK_AND_ASSIGN(const BlockReader reader, BlockReader::Open(segment));
    Definitions own;
    for (const Block& block : reader.blocks()) {
      if (block.type == pb::BLOCK_META) {
        pb::Meta meta;
        ASSERT_OK(reader.Read(block, meta));
        ASSERT_OK(own.Merge(meta));
        if (&block != &reader.blocks().front()) continue;
        ASSERT_EQ(meta.stored_before(pb::RECORD_ACTIVITY), found.size());
        continue;
      }
      pb::DeviceRecords device;
      std::vector<Activity> rows;
      ASSERT_OK(reader.Read(block, device));
      ASSERT_OK(DecodeRows(device.activities(), rows));
      for (const Activity& row : rows) {
        ASSERT_EQ(own.name(row.name), absl::StrCat("kernel", row.name));
        ASSERT_TRUE(block.times.earliest <= row.start && row.start <= block.times.latest);
        found.push_back(row.start);
      }
    }
  }
  EXPECT_EQ(found, sent);
}

TEST(Spool, WritesNothingMalformedAndRecoversFromAFailure) {
  const TempFolder folder;
  const Definitions definitions;
  Spool spool(folder.path() / "part", definitions, {});
  pb::Records records;
  records.mutable_launches()->add_time_ns(5);
  EXPECT_FALSE(spool.Append(records, 0).ok());
  std::filesystem::create_directory(folder.path() / "part");
  ASSERT_OK(spool.Append(records, 0));
  records.mutable_device()->mutable_activities()->add_start(-1);
  EXPECT_TRUE(absl::IsDataLoss(spool.Append(records, 0)));
  EXPECT_EQ(spool.stored()[pb::RECORD_LAUNCH], 1);
}

TEST(Spool, KeepsItsWindowInBoundedDiskThroughPauses) {
  std::mt19937 random(7);
  for (int round = 0; round < 10; ++round) {
    SCOPED_TRACE(round);
    const TempFolder folder;
    const Definitions definitions;
    const int ticks_kept = 4 * (2 + random() % 10);
    constexpr int64_t kTick = 250 * kMillisecond;
    Spool spool(folder.path(), definitions, Spool::Options::Keeping(ticks_kept * kTick));
    pb::Records heartbeat, launch;
    heartbeat.mutable_meta()->add_clock();
    launch.mutable_launches()->add_time_ns(5);
    int64_t now_ns = random();
    const auto send = [&](const pb::Records& records, int ticks) {
      for (int i = 0; i < ticks; ++i) ASSERT_OK(spool.Append(records, now_ns += kTick));
    };
    // How many launches it has. Those that were removed are counted.
    const auto kept = [&] {
      const BlockReader oldest = BlockReader::Open(ListProcesses(folder.path())->at(0).segments.at(0)).value();
      pb::Meta meta;
      EXPECT_TRUE(oldest.Read(oldest.blocks().at(0), meta).ok());
      return spool.stored()[pb::RECORD_LAUNCH] - meta.stored_before(pb::RECORD_LAUNCH);
    };
    send(launch, 2 * ticks_kept + random() % 50);
    EXPECT_GE(kept(), ticks_kept);
    EXPECT_LE(kept(), ticks_kept * 5 / 4);

    send(heartbeat, ticks_kept);
    const uint64_t bytes = spool.bytes();
    send(heartbeat, 1000);
    EXPECT_EQ(spool.bytes(), bytes);
    send(launch, 1);
    EXPECT_GE(kept(), ticks_kept * 3 / 4);

    for (int i = 0; i < 20; ++i) {
      send(heartbeat, random() % (2 * ticks_kept));
      send(launch, 1 + random() % 3);
      ASSERT_LE(ListProcesses(folder.path())->at(0).segments.size(), 10);
    }
  }
}

TEST(Definitions, TakesRepeatsAndRefusesGapsAndExcess) {
  Definitions definitions;
  pb::Meta meta;
  meta.set_first_name(1);
  meta.add_names("a");
  ASSERT_OK(definitions.Merge(meta));
  meta.add_names("b");
  ASSERT_OK(definitions.Merge(meta));
  meta.set_first_name(4);
  EXPECT_FALSE(definitions.Merge(meta).ok());
  meta.set_first_name(3);
  meta.set_names(0, std::string(kMaxNameBytes + 1, 'x'));
  EXPECT_FALSE(definitions.Merge(meta).ok());
  EXPECT_THAT(definitions.names(), ::testing::ElementsAre("", "a", "b"));
  EXPECT_EQ(definitions.name(77), "");

  meta.Clear();
  meta.mutable_process()->set_rank(kMaxRanks - 1);
  ASSERT_OK(definitions.Merge(meta));
  meta.mutable_process()->set_rank(kMaxRanks);
  EXPECT_FALSE(definitions.Merge(meta).ok());
}

TEST(Spool, ThreadsKeepTheirRolesHoweverManyThereAre) {
  const TempFolder folder;
  Definitions definitions;
  Spool spool(folder.path(), definitions, {});
  // Each id is autograd's in every third round, and comes again in the next.
  constexpr int kRounds = 4, kBatches = 5, kThreads = 1000;
  std::vector<std::pair<Launch, bool>> truth;
  for (int batch = 0; batch < kRounds * kBatches; ++batch) {
    pb::Records records;
    std::vector<Launch> launches;
    for (uint32_t i = 0; i < kThreads; ++i) {
      const uint32_t id = 1 + batch % kBatches * kThreads + i;
      const bool autograd = (id + batch / kBatches) % 3 == 0;
      pb::Thread& thread = *records.mutable_meta()->add_threads();
      thread.set_id(id);
      thread.set_name(autograd ? "pt_autograd_0" : "python");
      truth.emplace_back(launches.emplace_back(Launch{batch * kSecond + i, id, i}), autograd);
    }
    EncodeRows(launches, *records.mutable_launches());
    ASSERT_OK(definitions.Merge(records.meta()));
    ASSERT_OK(spool.Append(records, 0));
  }
  EXPECT_EQ(definitions.threads().size(), kMaxThreads);
  const ThreadRoles roles = ProcessReader::Open(ListProcesses(folder.path())->front().segments)->ReadLedger().threads;
  const auto is_right = [&](const auto& each) {
    return roles.IsAutograd(each.first.thread, each.first.time_ns) == each.second;
  };
  EXPECT_TRUE(std::ranges::all_of(truth, is_right));
}

}  // namespace
}  // namespace ndtrace
