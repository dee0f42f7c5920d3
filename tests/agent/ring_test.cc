#include "agent/core/ring.h"

#include <array>
#include <thread>
#include <vector>

#include "gtest/gtest.h"

namespace ndtrace {
namespace {

TEST(RingTest, KeepsTheOldestAndCountsTheRestOnEachLap) {
  Ring<int, 8> ring;
  for (int lap = 0; lap < 3; ++lap) {
    for (int i = 0; i < 11; ++i) ring.Push(i);
    std::vector<int> popped;
    ring.Drain([&](int value) { popped.push_back(value); });
    EXPECT_EQ(popped, (std::vector{0, 1, 2, 3, 4, 5, 6, 7}));
    EXPECT_EQ(ring.TakeDropped(), 3);
  }
}

TEST(RingTest, ADrainEndsThoughTheRingIsRefilled) {
  Ring<int, 8> ring;
  ring.Push(0);
  int popped = 0;
  ring.Drain([&](int /*value*/) { ring.Push(++popped); });
  EXPECT_EQ(popped, 8);
}

TEST(RingTest, ConcurrentWritersValuesArriveWholeAndInOrderOrAreCounted) {
  constexpr uint64_t kWriters = 4;
  constexpr uint64_t kValues = 50'000;
  using Value = std::array<uint64_t, 8>;  // The writer, then its number seven times.
  Ring<Value, 64> ring;
  std::atomic<uint64_t> finished = 0;
  std::vector<std::jthread> writers(kWriters);
  for (uint64_t writer = 0; writer < kWriters; ++writer) {
    writers[writer] = std::jthread([&, writer] {
      for (uint64_t n = 1; n <= kValues; ++n) {
        ring.Push({writer, n, n, n, n, n, n, n});
        if (n % 512 == 0) std::this_thread::yield();
      }
      ++finished;
    });
  }
  std::array<uint64_t, kWriters> latest{};
  uint64_t popped = 0;
  for (bool last_round = false; !last_round; std::this_thread::yield()) {
    last_round = finished == kWriters;
    ring.Drain([&](const Value& value) {
      const uint64_t n = value[1];
      ASSERT_EQ(value, (Value{value[0] % kWriters, n, n, n, n, n, n, n}));
      ASSERT_GT(n, latest[value[0]]);
      latest[value[0]] = n;
      ++popped;
    });
  }
  EXPECT_GE(popped, 64);
  EXPECT_EQ(popped + ring.TakeDropped(), kWriters * kValues);
}

}  // namespace
}  // namespace ndtrace
