#include "agent/core/outbox.h"

#include <random>

#include "base/limits.h"
#include "gtest/gtest.h"

namespace ndtrace {
namespace {

pb::Records SomeOperations(size_t count) {
  pb::Records records;
  EncodeRows(std::vector<Operation>(count, {.time_ns = 5, .bytes = 1000}),
             *records.mutable_ledger()->mutable_operations());
  return records;
}

std::vector<pb::Batch> TakeAll(Outbox& outbox) {
  std::vector<pb::Batch> batches;
  while (const std::optional<std::string> bytes = outbox.Next(1, /*heartbeat=*/false)) {
    EXPECT_LE(bytes->size(), kMaxAgentMessageBytes);
    EXPECT_TRUE(batches.emplace_back().ParseFromString(*bytes));
  }
  return batches;
}

TEST(OutboxTest, InEachRecordingWhatIsProducedIsSentOrCountedAsLost) {
  std::mt19937 random(3);
  Outbox outbox({}, 8 << 10);
  uint64_t sequence = 0;
  for (uint64_t recording = 2; recording < 12; ++recording) {
    uint64_t produced = 0;
    uint64_t sent = 0;
    pb::Batch last;
    const auto send = [&] {
      for (const pb::Batch& batch : TakeAll(outbox)) {
        EXPECT_GT(batch.sequence(), std::exchange(sequence, batch.sequence()));
        EXPECT_EQ(batch.recording(), recording);
        sent += CountRecords(batch.records())[pb::RECORD_OPERATION];
        last = batch;
      }
    };
    outbox.BeginRecording(recording);
    for (int i = 0; i < 100; ++i) {
      const size_t count = 1 + random() % 300;
      produced += count;
      if (random() % 10 == 0) {
        outbox.CountLost(pb::RECORD_OPERATION, "ledger_ring_full", count);
      } else {
        outbox.Push(SomeOperations(count));
      }
      if (random() % 30 == 0) send();
    }
    outbox.EndRecording(77);
    send();

    EXPECT_EQ(last.records().meta().end_ns(), 77);
    ASSERT_EQ(last.records().meta().tallies_size(), 1);
    const pb::Tally& tally = last.records().meta().tallies(0);
    EXPECT_EQ(tally.produced(), produced);
    EXPECT_GT(sent, 0);
    ASSERT_EQ(tally.lost_size(), 2);
    EXPECT_EQ(sent + tally.lost().at("agent_queue_full") + tally.lost().at("ledger_ring_full"), produced);
  }
}

TEST(OutboxTest, WhileWatchingTheNewestOperationsAreKept) {
  Outbox outbox({}, 4 << 10);
  uint64_t produced = 0;
  for (size_t count = 1; count <= 100; ++count) {
    outbox.Push(SomeOperations(count));
    produced += count;
  }
  const std::vector<pb::Batch> batches = TakeAll(outbox);
  uint64_t sent = 0;
  for (const pb::Batch& batch : batches) sent += CountRecords(batch.records())[pb::RECORD_OPERATION];
  EXPECT_EQ(CountRecords(batches.back().records())[pb::RECORD_OPERATION], 100);
  EXPECT_LT(sent, produced);
  EXPECT_EQ(sent + batches.back().status().ledger_lost(), produced);
}

TEST(OutboxTest, EachConnectionGetsAllNamesBeforeAnyRecord) {
  Outbox outbox({}, 1 << 20);
  constexpr uint32_t kNames = 300;
  for (uint32_t i = 1; i <= kNames; ++i) {
    const std::string name = std::to_string(i) + std::string(kMaxNameBytes, 'x');
    EXPECT_EQ(outbox.Intern(name).id, i);
    EXPECT_EQ(outbox.Intern(name).text, name.substr(0, kMaxNameBytes));
  }
  for (int connection = 0; connection < 2; ++connection) {
    outbox.Push(SomeOperations(1));
    outbox.Hello(1);
    const std::vector<pb::Batch> batches = TakeAll(outbox);
    uint32_t names = 0;
    for (const pb::Batch& batch : batches) {
      EXPECT_EQ(batch.records().meta().first_name(), names);
      names += batch.records().meta().names_size();
      EXPECT_EQ(batch.records().has_ledger(), &batch == &batches.back());
    }
    EXPECT_EQ(names, kNames + 1);
  }
}

}  // namespace
}  // namespace ndtrace
