#include <random>

#include "daemon/digest/digest.h"
#include "proto/packed_columns.h"
#include "proto/records.h"
#include "tests/support/test_util.h"

namespace ndtrace {
namespace {

template <typename Row>
class ColumnsTest : public ::testing::Test {};
using RowTypes = ::testing::Types<Activity, ApiCall, Launch, Operation, PlanLaunch, GraphNode, CallSite, RangeEvent,
                                  Span, SpanOperation, DigestRange>;
TYPED_TEST_SUITE(ColumnsTest, RowTypes);

TYPED_TEST(ColumnsTest, RandomRowsSurviveTheWire) {
  using Row = TypeParam;
  std::mt19937_64 random(3);
  for (int round = 0; round < 100; ++round) {
    std::vector<Row> rows(random() % 20);
    typename Row::Columns sent;
    Row::Visit(sent, [&](const char* /*name*/, auto field, auto& /*column*/, bool /*delta*/) {
      const bool zeros = random() % 3 == 0;
      for (Row& row : rows) {
        row.*field = static_cast<std::remove_reference_t<decltype(row.*field)>>(zeros ? 0 : random() >> random() % 64);
      }
    });
    EncodeRows(rows, sent);
    typename Row::Columns received;
    ASSERT_TRUE(received.ParseFromString(sent.SerializeAsString()));
    std::vector<Row> decoded(1);
    ASSERT_OK(DecodeRows(received, decoded));
    std::vector<Row> direct(1);
    ASSERT_OK(DecodePackedRows(sent.SerializeAsString(), direct, [](const Row& /*row*/) { return true; }));
    ASSERT_EQ(decoded.size(), 1 + rows.size());
    ASSERT_EQ(direct.size(), 1 + rows.size());
    Row::Visit(sent, [&](const char* name, auto field, auto& /*column*/, bool /*delta*/) {
      for (size_t i = 0; i < rows.size(); ++i) {
        ASSERT_TRUE(decoded[1 + i].*field == rows[i].*field && direct[1 + i].*field == rows[i].*field) << name;
      }
    });
  }
}

TEST(Columns, UnequalLengthsAreRefused) {
  pb::Launches launches;
  EncodeRows(std::vector<Launch>{{1, 2, 3}, {4, 5, 6}}, launches);
  launches.add_thread(7);
  std::vector<Launch> rows;
  EXPECT_TRUE(absl::IsDataLoss(DecodeRows(launches, rows)));
  EXPECT_TRUE(rows.empty());
  EXPECT_FALSE(Measure(launches).ok());
}

TEST(PackedColumns, WhatIsAcceptedIsWhatProtobufReads) {
  std::mt19937_64 random(4);
  int accepted = 0;
  for (int round = 0; round < 3000; ++round) {
    std::vector<Launch> rows(1 + random() % 5);
    for (Launch& row : rows) row = {static_cast<int64_t>(random() >> random() % 64), 300, 7};
    pb::Launches message;
    EncodeRows(rows, message);
    std::string wire = message.SerializeAsString();
    const size_t place = random() % wire.size();
    round % 2 == 0 ? wire.resize(place) : void(wire[place] ^= static_cast<char>(0x80 >> random() % 2));
    std::vector<Launch> direct, parsed;
    const bool ok = DecodePackedRows(wire, direct, [](const Launch& /*row*/) { return true; }).ok();
    ASSERT_EQ(ok, message.ParseFromString(wire) && DecodeRows(message, parsed).ok()) << round;
    ASSERT_EQ(direct.size(), parsed.size());
    for (size_t i = 0; i < direct.size(); ++i) ASSERT_EQ(direct[i].time_ns, parsed[i].time_ns);
    accepted += ok;
  }
  EXPECT_GT(accepted, 100);
  EXPECT_LT(accepted, 2900);
}

TEST(PackedColumns, LongColumnsOfEveryMixOfLengthsAreExact) {
  std::mt19937_64 random(5);
  for (int round = 0; round < 400; ++round) {
    // Entries of one byte, of up to four and of more each have their own way, and a few are longer than the rest.
    const int usual_bits = 1 + round % 40, rare_one_in = 1 << round % 9;
    const auto value = [&] {
      const int bits = 1 + random() % (random() % rare_one_in == 0 && round % 2 == 0 ? 63 : usual_bits);
      return static_cast<int64_t>(random()) >> (64 - bits);
    };
    pb::Launches message;
    for (size_t count = 1 + random() % 700; count > 0; --count) {
      message.add_time_ns(value());
      message.add_thread(value());
    }
    std::vector<Launch> direct, parsed;
    const auto decode = [&] {
      return DecodePackedRows(message.SerializeAsString(), direct, [](const Launch& /*row*/) { return true; });
    };
    ASSERT_OK(decode());
    ASSERT_OK(DecodeRows(message, parsed));
    ASSERT_EQ(direct.size(), parsed.size());
    for (size_t i = 0; i < direct.size(); ++i) {
      ASSERT_EQ(direct[i].time_ns, parsed[i].time_ns) << round;
      ASSERT_EQ(direct[i].thread, parsed[i].thread) << round;
    }
    round % 3 == 0 && direct.size() > 1 ? message.mutable_thread()->RemoveLast() : message.add_thread(value());
    ASSERT_TRUE(absl::IsDataLoss(decode())) << round;
    ASSERT_EQ(direct.size(), parsed.size());
  }
}

TEST(Measure, GivesCountsAndTheRangeOfUnorderedTimes) {
  pb::DeviceRecords device;
  EncodeRows(std::vector<Activity>{{.start = 50}, {.start = 10}, {.start = 30}}, *device.mutable_activities());
  ASSERT_OK_AND_ASSIGN(const Extent extent, Measure(device));
  EXPECT_EQ(extent.counts[pb::RECORD_ACTIVITY], 3);
  EXPECT_EQ(extent.starts.earliest, 10);
  EXPECT_EQ(extent.starts.latest, 50);
}

TEST(Measure, RefusesTimesThatCouldOverflow) {
  for (const Activity& activity : {Activity{.start = -1}, Activity{.start = kMaxTime + 1}, Activity{.duration = -1},
                                   Activity{.duration = kMaxDuration + 1}}) {
    pb::DeviceRecords device;
    EncodeRows(std::vector<Activity>{activity}, *device.mutable_activities());
    EXPECT_TRUE(absl::IsDataLoss(Measure(device).status()));
  }
}

}  // namespace
}  // namespace ndtrace
