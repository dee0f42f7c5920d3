#include "daemon/node/history/straggler.h"

#include "absl/strings/str_cat.h"
#include "daemon/store/capture.h"
#include "daemon/store/process_reader.h"
#include "tests/support/simulated.h"

namespace ndtrace {
namespace {

// A process's ledger, as its daemon gets it.
struct ReplayedRank {
  Definitions definitions;
  std::vector<Operation> operations;
  std::string host = "node";
  int64_t clock_offset_ns = 0;  // What the coordinator is off by,
  int64_t clock_error_ns = 0;   // and the most that it knows it may be.
};
using ReplayedJob = std::vector<ReplayedRank>;

// Compares the ranks at several moments of the job, of which the last is its end.
std::vector<pb::StragglerCheck> CompareDuring(const ReplayedJob& job, uint32_t fewest_steps, int moments = 1) {
  TimeRange times;
  for (const ReplayedRank& rank : job) {
    for (const Operation& operation : rank.operations) times.Add(operation.time_ns);
  }
  std::vector<RecentOperations> ledgers(job.size());
  std::vector<size_t> added(job.size());
  std::vector<pb::StragglerCheck> checks;
  for (int moment = 1; moment <= moments; ++moment) {
    const int64_t now_ns = times.latest - (times.latest - times.earliest) / moments * (moments - moment);
    std::vector<pb::RankEnqueues> described(job.size());
    std::vector<TimedEnqueues> timed;
    for (size_t i = 0; i < job.size(); ++i) {
      std::vector<Operation> rows;
      for (size_t& next = added[i]; next < job[i].operations.size() && job[i].operations[next].time_ns <= now_ns;) {
        rows.push_back(job[i].operations[next++]);
      }
      pb::Operations batch;
      EncodeRows(rows, batch);
      EXPECT_EQ(ledgers[i].Add(batch), absl::OkStatus());
      described[i] = ledgers[i].pauses().Describe(job[i].definitions, ProcessTime{now_ns});
      described[i].mutable_place()->set_rank(job[i].definitions.process().rank());
      described[i].mutable_place()->set_host(job[i].host);
      timed.push_back({&described[i], now_ns + job[i].clock_offset_ns, job[i].clock_error_ns});
    }
    checks.push_back(FindStraggler(timed, job.size(), fewest_steps));
  }
  return checks;
}

pb::StragglerCheck CompareAtEnd(const ReplayedJob& job) { return CompareDuring(job, kFewestStepsForStraggler).back(); }

std::vector<int> Blamed(const pb::StragglerCheck& check) {
  std::vector<int> ranks;
  for (const pb::RankPlace& place : check.ranks()) ranks.push_back(place.rank());
  return ranks;
}

ReplayedJob SimulatedLedgers(sim::Config config) {
  config.steps = 28;
  const sim::Job job = sim::Job::Run(config).value();
  ReplayedJob ranks(job.world_size());
  for (int rank = 0; rank < job.world_size(); ++rank) {
    EXPECT_EQ(ranks[rank].definitions.Merge(sim::DefinitionsOf(job, rank)), absl::OkStatus());
    for (const sim::HostOperation& each : sim::OperationsOf(job, rank))
      ranks[rank].operations.push_back(each.operation);
  }
  return ranks;
}

ReplayedJob RecordedLedgers(const std::filesystem::path& folder) {
  ReplayedJob ranks;
  const Capture capture = OpenCapture(folder).value();
  for (const ProcessFiles& files : capture.parts.at(0).processes) {
    ProcessReader reader = ProcessReader::Open(files.segments).value();
    std::vector<Operation> operations = reader.ReadLedger().operations;
    if (!operations.empty()) ranks.push_back({reader.definitions(), std::move(operations)});
  }
  return ranks;
}

// Four ranks, each on a host of its own, that enqueue two all-reduces in a step of 100 ms, at these times.
ReplayedJob ScriptedLedgers(const std::function<std::pair<int, int>(int rank)>& enqueue_ms) {
  ReplayedJob ranks(4);
  for (int rank = 0; rank < ranks.size(); ++rank) {
    pb::Meta meta;
    meta.mutable_process()->set_rank(rank);
    meta.add_communicators()->set_id(1);
    meta.mutable_communicators(0)->set_size(ranks.size());
    EXPECT_EQ(ranks[rank].definitions.Merge(meta), absl::OkStatus());
    ranks[rank].host = absl::StrCat("node", rank);
    for (uint64_t i = 0; i < 80; ++i) {
      const int64_t ms = 1000 + i / 2 * 100 + (i % 2 == 0 ? enqueue_ms(rank).first : enqueue_ms(rank).second);
      ranks[rank].operations.push_back({.time_ns = ms * kMillisecond,
                                        .communicator = 1,
                                        .function = pb::FUNCTION_ALL_REDUCE,
                                        .sequence = i,
                                        .bytes = 4096 * (1 + i % 2)});
    }
  }
  return ranks;
}

TEST(StragglerTest, ARankThatItsPeersWaitForIsNamedWithTheWait) {
  const pb::StragglerCheck check =
      CompareAtEnd(ScriptedLedgers([](int rank) { return rank == 2 ? std::pair(45, 50) : std::pair(0, 5); }));
  EXPECT_EQ(Blamed(check), std::vector{2});
  EXPECT_NEAR(check.late_ns(), 40 * kMillisecond, kMillisecond);
  EXPECT_THAT(check.summary(), ::testing::HasSubstr("rank 2 on node2"));
}

TEST(StragglerTest, ARankThatRunsLessFarAheadOfItsGpuIsNone) {
  // Rank 0 reads the loss in each step, and the others enqueue on regardless.
  const pb::StragglerCheck check =
      CompareAtEnd(ScriptedLedgers([](int rank) { return rank == 0 ? std::pair(130, 135) : std::pair(0, 50); }));
  EXPECT_EQ(check.result(), pb::StragglerCheck::NONE) << check.summary();
}

TEST(StragglerTest, AClockThatIsOffWithinItsBoundBlamesNobody) {
  for (const int offset_ms : {-400, -45, -20, 20, 45, 60, 145}) {
    ReplayedJob job = ScriptedLedgers([](int /*rank*/) { return std::pair(0, 5); });
    job[1].clock_offset_ns = offset_ms * kMillisecond;
    job[1].clock_error_ns = std::abs(offset_ms) * kMillisecond;
    const pb::StragglerCheck check = CompareAtEnd(job);
    EXPECT_EQ(check.result(), pb::StragglerCheck::CANNOT_BE_TOLD) << offset_ms << check.summary();
    EXPECT_THAT(check.summary(), ::testing::HasSubstr("clocks"));
  }
}

TEST(StragglerTest, WithoutEveryRankOrWithFewStepsItCannotBeTold) {
  ReplayedJob job = ScriptedLedgers([](int rank) { return rank == 2 ? std::pair(45, 50) : std::pair(0, 5); });
  EXPECT_THAT(CompareDuring(job, kFewestStepsForStraggler, 4)[0].summary(), ::testing::HasSubstr("fewer than 16"));
  job.pop_back();
  EXPECT_THAT(CompareAtEnd(job).summary(), ::testing::HasSubstr("cannot be told: only 3 of 4 ranks"));
}

TEST(StragglerTest, ASimulatedSlowHostIsNamedAndAPlainPipelineCannotBeTold) {
  for (const sim::Layout& layout : {sim::Layout{.dp = 4}, sim::Layout{.dp = 2, .tp = 2}}) {
    const pb::StragglerCheck check =
        CompareAtEnd(SimulatedLedgers({.layout = layout, .fault = {sim::Fault::kSlowHost, 3, 1}}));
    EXPECT_EQ(Blamed(check), std::vector{3}) << layout.ToString() << check.summary();
  }
  const pb::StragglerCheck check = CompareAtEnd(SimulatedLedgers({.layout = {.pp = 4, .microbatches = 4}}));
  EXPECT_EQ(check.result(), pb::StragglerCheck::CANNOT_BE_TOLD) << check.summary();
}

TEST(StragglerTest, NoSimulatedRankIsBlamedUnlessItHasTheFault) {
  int named = 0, slow_hosts = 0;
  for (const uint64_t seed : Seeds(1, 18)) {
    sim::Config config = sim::RandomJobWith(static_cast<sim::Traffic>(seed / 3 % sim::kTrafficCount), seed);
    if (seed % 3 != 0) config = {.layout = sim::RandomLayout(seed, 8), .seed = seed};
    if (seed % 3 == 1) config.fault = sim::RandomFault(config.layout, seed);
    if (seed % 3 == 2) config.fault = {sim::Fault::kSlowHost, static_cast<int>(seed % config.layout.world_size()), 1};
    const sim::Fault::Kind kind = config.fault.kind;
    const bool of_one_rank = kind == sim::Fault::kSlowHost || kind == sim::Fault::kSlowGpu ||
                             kind == sim::Fault::kSlowLink || kind == sim::Fault::kDataImbalance;
    const pb::StragglerCheck check = CompareAtEnd(SimulatedLedgers(config));
    slow_hosts += kind == sim::Fault::kSlowHost;
    if (check.ranks().empty()) continue;
    named += kind == sim::Fault::kSlowHost;
    EXPECT_TRUE(of_one_rank && Blamed(check) == std::vector{config.fault.rank})
        << "seed " << seed << ", " << config.layout.ToString() << ", " << sim::kFaultNames[kind] << " on "
        << config.fault.rank << ": " << check.summary();
  }
  RecordProperty("named", absl::StrCat(named, " of ", slow_hosts, " slow hosts"));
}

// These recordings are short, so they are compared after far fewer steps than a daemon waits for.
TEST(StragglerTest, OfRealJobsOnlyTheOneWithASlowLoaderHasOne) {
  std::vector<std::filesystem::path> folders = {NDTRACE_SOURCE_DIR "/tests/captures/pytorch"};
  if (const char* samples = std::getenv("NDTRACE_SAMPLE_CAPTURES")) folders.emplace_back(samples);
  for (const std::filesystem::path& folder : folders) {
    for (const auto& entry : std::filesystem::directory_iterator(folder)) {
      const std::filesystem::path& capture = entry.path();
      if (!OpenCapture(capture).ok()) continue;
      SCOPED_TRACE(capture);
      const ReplayedJob job = RecordedLedgers(capture);
      const bool has_one = capture.filename() == "finetune-slow-loader";
      const std::vector<pb::StragglerCheck> checks = CompareDuring(job, 6, 8);
      for (const pb::StragglerCheck& check : checks) {
        EXPECT_TRUE(check.ranks().empty() || (has_one && Blamed(check) == std::vector{2})) << check.summary();
      }
      RecordProperty(capture.filename(), checks.back().summary());
      if (has_one) {
        EXPECT_EQ(Blamed(CompareAtEnd(job)), std::vector{2});
      }
    }
  }
}

}  // namespace
}  // namespace ndtrace
