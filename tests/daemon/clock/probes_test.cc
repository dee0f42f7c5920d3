#include <cmath>
#include <future>

#include "base/clock.h"
#include "daemon/clock/probe_log.h"
#include "daemon/clock/probe_service.h"
#include "tests/sim/random.h"
#include "tests/support/test_util.h"

namespace ndtrace {
namespace {

constexpr int64_t kBootedNs = 1000 * kSecond;

// The reference's clock as a function of the host's.
struct TrueOffset {
  double offset_ns;
  double drift;
  double swing = 0;  // The rate swings by this much either way, once a minute.

  int64_t At(int64_t host_ns) const {
    constexpr double kRadianNs = 10.0 * kSecond;
    const auto elapsed_ns = static_cast<double>(host_ns - kBootedNs);
    return std::llround(offset_ns + drift * elapsed_ns + swing * kRadianNs * std::sin(elapsed_ns / kRadianNs));
  }
};

struct Path {
  double out_ns = 2000;
  double back_ns = 2000;
  double jitter_ns = 5000;
  double loss = 0;
  Period dead;
};

pb::ClockProbes ProbeFor(int64_t duration_ns, const TrueOffset& truth, const Path& path, sim::Random& random) {
  pb::ClockProbes probes;
  for (int64_t sent_ns = kBootedNs; sent_ns < kBootedNs + duration_ns; sent_ns += 50 * kMillisecond) {
    if (random.Uniform(0, 1) < path.loss || (sent_ns > path.dead.from_ns && sent_ns < path.dead.to_ns)) continue;
    const int64_t arrived_ns = sent_ns + std::llround(path.out_ns + random.Uniform(0, path.jitter_ns));
    const int64_t left_ns = arrived_ns + 100 * kMicrosecond;
    const int64_t answered_ns = left_ns + std::llround(path.back_ns + random.Uniform(0, path.jitter_ns));
    pb::ClockExchange exchange;
    exchange.set_sent_ns(sent_ns);
    exchange.set_elapsed_ns(answered_ns - sent_ns);
    exchange.set_most_ns(arrived_ns + truth.At(arrived_ns) - sent_ns);
    exchange.set_least_ns(left_ns + truth.At(left_ns) - answered_ns);
    KeepFastest(exchange, probes);
  }
  return probes;
}

// Also checks that the truth is inside the bounds throughout.
int64_t WorstError(const pb::ClockProbes& probes, int64_t duration_ns, const TrueOffset& truth) {
  const std::optional<OffsetFit> fit = FitProbes(probes, {kBootedNs, kBootedNs + duration_ns});
  if (!fit) return std::numeric_limits<int64_t>::max();
  int64_t least_ns = 0, most_ns = 0;
  for (int64_t time_ns = kBootedNs; time_ns <= kBootedNs + duration_ns; time_ns += duration_ns / 997) {
    least_ns = std::min(least_ns, truth.At(time_ns) - fit->map.OffsetAt(time_ns));
    most_ns = std::max(most_ns, truth.At(time_ns) - fit->map.OffsetAt(time_ns));
  }
  EXPECT_LE(-least_ns, fit->below_ns);
  EXPECT_LE(most_ns, fit->above_ns);
  return std::max(-least_ns, most_ns);
}

TEST(ProbeFit, FollowsAWanderingClockOnAQuietLink) {
  for (uint64_t seed = 1; seed <= 10; ++seed) {
    sim::Random random({seed});
    const TrueOffset truth{random.Uniform(-9, 9) * kSecond, random.Uniform(-100e-6, 100e-6), 2e-6};
    const int64_t duration_ns = static_cast<int64_t>(seed * seed) * 2 * kSecond;
    const pb::ClockProbes probes = ProbeFor(duration_ns, truth, {}, random);
    EXPECT_LE(probes.exchanges_size(), kMaxExchanges);
    EXPECT_LT(WorstError(probes, duration_ns, truth), 10 * kMicrosecond) << seed;
  }
}

TEST(ProbeFit, TheBoundCoversAsymmetryLossAndADeadReference) {
  for (uint64_t seed = 1; seed <= 100; ++seed) {
    SCOPED_TRACE(seed);
    sim::Random random({seed});
    const TrueOffset truth{random.Uniform(-9, 9) * kSecond, random.Uniform(-500e-6, 500e-6), random.Uniform(0, 25e-6)};
    const double duration_ns = random.Uniform(1, 60) * kSecond;
    const auto delay_ns = [&] { return std::pow(10, random.Uniform(3, 7)); };
    const int64_t dies_ns = kBootedNs + std::llround(random.Uniform(0.5, 1.5) * duration_ns);
    const Path path{delay_ns(), delay_ns(), delay_ns(), random.Uniform(0, 0.5), {dies_ns, dies_ns + 20 * kSecond}};
    const pb::ClockProbes probes = ProbeFor(std::llround(duration_ns), truth, path, random);
    EXPECT_LT(WorstError(probes, std::llround(duration_ns), truth), 50 * kMillisecond);
  }
}

TEST(ProbeFit, AllowsForAClockThatIsSlewedHard) {
  sim::Random random({1});
  const TrueOffset truth{0, 0, 400e-6};
  EXPECT_LT(WorstError(ProbeFor(90 * kSecond, truth, {}, random), 90 * kSecond, truth), kMillisecond);
}

TEST(ProbeFit, RefusesAJumpDamageAndSilence) {
  sim::Random random({1});
  const Period period{kBootedNs, kBootedNs + 5 * kSecond};
  pb::ClockProbes probes = ProbeFor(5 * kSecond, {0, 0}, {}, random);
  ASSERT_TRUE(FitProbes(probes, period));
  pb::ClockExchange& last = *probes.mutable_exchanges()->rbegin();
  last.set_most_ns(last.most_ns() + kSecond);
  last.set_least_ns(last.least_ns() + kSecond);
  EXPECT_FALSE(FitProbes(probes, period));
  last.set_least_ns(std::numeric_limits<int64_t>::min());
  EXPECT_FALSE(FitProbes(probes, period));
  EXPECT_FALSE(FitProbes({}, period));
}

TEST(PacketStamps, ASteppedWallClockNeverMakesThemWrong) {
  constexpr int64_t kWall = 1'700'000'000 * kSecond, kPassed = 5000;
  const ClockReading first{1000, kWall + 1010, 1020};
  for (const int64_t step_ns : {-kSecond, int64_t{-700}, int64_t{0}, int64_t{700}, kSecond}) {
    const ClockReading second{9000, kWall + 9010 + step_ns, 9020};
    for (const int64_t stamp_ns : {kWall + kPassed, kWall + kPassed + step_ns}) {
      const int64_t slack_ns = std::min<int64_t>(std::abs(step_ns) + 10, 4020);
      EXPECT_THAT(kPassed - EarliestTime(stamp_ns, first, second),
                  testing::AllOf(testing::Ge(0), testing::Le(slack_ns)));
      EXPECT_THAT(LatestTime(stamp_ns, first, second) - kPassed, testing::AllOf(testing::Ge(0), testing::Le(slack_ns)));
    }
    EXPECT_EQ(EarliestTime(std::nullopt, first, second), 1000);
    EXPECT_EQ(LatestTime(std::nullopt, first, second), 9020);
  }
}

SendProbePacket SendInto(std::vector<std::string>& packets, int64_t time_ns) {
  return [&packets, time_ns](std::string_view bytes) {
    packets.emplace_back(bytes);
    return time_ns;
  };
}

TEST(ProbeProtocol, OnlyAnIntactQueryUnderTheKeyIsAnswered) {
  std::vector<std::string> queries, replies;
  Prober("key", 7).Ask(SendInto(queries, 0));
  EXPECT_FALSE(AnswerProbe("other", queries[0], 0, SendInto(replies, 0)));
  for (size_t i = 0; i < queries[0].size(); ++i) {
    std::string changed = queries[0];
    changed[i] ^= 1;
    EXPECT_FALSE(AnswerProbe("key", changed, 0, SendInto(replies, 0)));
    EXPECT_FALSE(AnswerProbe("key", queries[0].substr(0, i), 0, SendInto(replies, 0)));
  }
  EXPECT_TRUE(replies.empty());
  ASSERT_TRUE(AnswerProbe("key", queries[0], 0, SendInto(replies, 0)));
  EXPECT_FALSE(AnswerProbe("key", replies[0], 0, SendInto(queries, 0)));
}

TEST(ProbeProtocol, DoubledAndReorderedPacketsGiveOneTrueExchange) {
  std::vector<std::string> queries, replies;
  Prober prober("key", 7);
  prober.Ask(SendInto(queries, 100));
  AnswerProbe("key", queries[0], 5110, SendInto(replies, 5120));
  AnswerProbe("key", queries[0], 5900, SendInto(replies, 5910));
  EXPECT_FALSE(prober.Take(replies[1], 125));
  EXPECT_FALSE(prober.Take(replies[3], 126));
  const pb::ClockExchange exchange = prober.Take(replies[0], 130).value_or(pb::ClockExchange());
  EXPECT_EQ(exchange.most_ns(), 5010);
  EXPECT_EQ(exchange.least_ns(), 4990);
  EXPECT_FALSE(prober.Take(replies[2], 920));
}

TEST(ProbeService, FindsNoOffsetOnLoopback) {
  std::promise<pb::ClockExchange> first;
  std::once_flag once;
  ASSERT_OK_AND_ASSIGN(const auto reference, ProbeService::Start("127.0.0.1", 0, "a"));
  ASSERT_OK_AND_ASSIGN(const auto host, ProbeService::Start("127.0.0.1", 0, "b"));
  EXPECT_FALSE(ProbeService::Start("127.0.0.1", reference->reference().port(), "c").ok());
  const auto take = [&](const pb::ClockExchange& each) { std::call_once(once, [&] { first.set_value(each); }); };
  ASSERT_OK(host->Follow(reference->reference(), {[] { return true; }, take}));
  std::future<pb::ClockExchange> future = first.get_future();
  ASSERT_EQ(future.wait_for(std::chrono::seconds(60)), std::future_status::ready);
  const pb::ClockExchange exchange = future.get();
  EXPECT_GE(exchange.most_ns(), 0);
  EXPECT_LE(exchange.least_ns(), 0);
}

}  // namespace
}  // namespace ndtrace
