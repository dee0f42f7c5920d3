// Simulated jobs, with the counters that the real readers take from a fake NVML, sysfs and procfs.

#include <random>

#include "daemon/analysis/causes/counter_causes.h"
#include "daemon/node/health/counter_log.h"
#include "daemon/node/health/gpu_reader.h"
#include "daemon/node/health/host_reader.h"
#include "daemon/node/health/port_reader.h"
#include "daemon/node/health/xid_reader.h"
#include "daemon/output/next_action.h"
#include "daemon/output/sentences.h"
#include "tests/daemon/health/fake_host.h"
#include "tests/support/simulated.h"

namespace ndtrace {
namespace {

using ::testing::Contains;
using ::testing::Not;

constexpr int kCulprit = 5, kPid = 100;
constexpr int kRounds = 4;

// Changes a host's files before each of its readings, which lie evenly from the job's start to its end.
struct Moment {
  const FakeHost& host;
  int round;
  int64_t elapsed_ns;
};
using Change = std::function<void(const Moment&)>;

void RecordCounters(const Timeline& timeline, const Rank& rank, const Change& change, int rounds = kRounds) {
  const FakeHost host;
  host.SetGpu(0, "uuid", rank.gpu_uuid);
  host.SetGpu(0, "processes", "100 90");
  host.Write("sys/bus/pci/devices/0000:1a:00.0/numa_node", 0);
  host.AddPort("mlx5_0");
  host.AddPort("storage");
  host.AddProcess(kPid);
  GpuReader gpus(host.sources());
  PortReader ports(host.sources());
  HostReader processes(host.sources());
  const HealthDemand demand{true, {{rank.files.instance, kPid, FakeHost::kStartTicks}}};
  const JobOnHost job{{rank.files.instance}, {kPid}, {{rank.gpu_uuid, 1}}};
  CounterLog log;
  const auto add = [&](Readings readings, HostTime time) {
    readings.time = time;
    log.Add(readings, job);
    for (const pb::HardwareEvent& event : readings.events) log.AddEvent(event);
  };
  for (int round = 0; round <= rounds; ++round) {
    const int64_t elapsed_ns = rank.span_ns() * round / rounds;
    const HostTime now{rank.head().first_start_ns() + elapsed_ns};
    host.SetPort("mlx5_0", "counters/port_xmit_data", 1'000'000 * round);
    host.SetPort("storage", "counters/port_xmit_data", 1'000 * round);
    change({host, round, elapsed_ns});
    add(gpus.Read(demand), now);
    add(ports.Read(demand), now);
    add(processes.Read(demand, now), now);
    if (std::filesystem::exists(host.sources().sysfs / "../nvml/xids"))
      add(XidReader(host.sources()).Read(demand), now);
  }
  ASSERT_OK(WriteCounters(timeline.capture.parts[rank.part].folder, log.Counters()));
}

Change Gpu(const char* name, auto value) {
  return [=](const Moment& now) { now.host.SetGpu(0, name, value); };
}
Change RisingOnGpu(const char* name, int each_round) {
  return [=](const Moment& now) { now.host.SetGpu(0, name, each_round * now.round); };
}
Change RisingOnPort(const char* card, const char* file, int each_round) {
  return [=](const Moment& now) { now.host.SetPort(card, file, each_round * now.round); };
}
Change WaitingForCore(double share) {
  return [=](const Moment& now) { now.host.SetThread(kPid, kPid, 1, std::llround(share * now.elapsed_ns)); };
}
Change Both(const Change& first, const Change& second) {
  return [=](const Moment& now) { first(now), second(now); };
}
void Healthy(const Moment& /*now*/) {}

// Each rank has its own host.
class Causes : public ::testing::Test {
 protected:
  void Run(sim::Fault fault, int steps = 6) {
    ASSERT_OK_AND_ASSIGN(job_, Simulate({.layout = k3dLayout, .fault = fault, .steps = steps, .ranks_per_host = 1}));
    SetAll(Healthy);
  }
  void SetAll(const Change& change, int rounds = kRounds) {
    for (const Rank& rank : timeline().ranks) RecordCounters(timeline(), rank, change, rounds);
  }
  // The first finding's cause, with this change on the culprit's host.
  std::string_view CauseWith(const Change& change) {
    RecordCounters(timeline(), timeline().ranks[kCulprit], change);
    return Analysed().findings.at(0).cause;
  }
  const Report& Analysed() { return report_ = Analyse(timeline()).value(); }
  std::vector<std::string> Evidence() { return EvidenceLines(timeline(), report_, report_.findings.at(0)); }
  const Timeline& timeline() { return job_.value().timeline; }

  std::optional<Simulated> job_;
  Report report_;
};

TEST_F(Causes, OfASlowGpu) {
  Run({sim::Fault::kSlowGpu, kCulprit, 0.5});
  EXPECT_EQ(CauseWith(Healthy), "");
  EXPECT_THAT(
      Evidence(),
      Contains("rank 5 has GPU 0 (GPU-00000000-0000-0000-0000-000000000005, PCI 0000:1a:00.0) of host sim0005"));
  const std::string general = NextAction(report_.findings[0]);

  EXPECT_EQ(CauseWith(Both(Gpu("sm_clock", 1320), Gpu("reasons", 0x20))), "throttling");
  EXPECT_THAT(Evidence(), Contains("its SM clock is 1320 MHz against 1980 on its peers"));
  EXPECT_THAT(Evidence(), Contains(::testing::StartsWith("its clocks are lowered by its temperature for 100%")));
  EXPECT_NE(NextAction(report_.findings[0]), general);
  EXPECT_EQ(CauseWith(Both(Gpu("sm_clock", 1320), Gpu("power_limit", 400'000))), "throttling");
  EXPECT_THAT(Evidence(), Contains("its power limit is 400 W against 700 on its peers"));
  EXPECT_EQ(CauseWith(Both(Gpu("sm_clock", 1320), Gpu("reasons", 0))), "low_clocks");
  EXPECT_EQ(CauseWith(Both(Gpu("sm_clock", 1880), Gpu("reasons", 0x20))), "") << "5% of the clock do not explain 50%";

  EXPECT_EQ(CauseWith(Gpu("processes", "100 60 7 35")), "shared_gpu");
  EXPECT_THAT(NextAction(report_.findings[0]), ::testing::HasSubstr("other process"));
  EXPECT_THAT(Evidence(), Not(Contains(::testing::HasSubstr("MPS"))));
  EXPECT_EQ(CauseWith(Gpu("processes", "5100 60 7 35")), "shared_gpu");
  EXPECT_EQ(CauseWith(Gpu("processes", "100 90 7 0")), "") << "the other process is idle";

  const Change xid = [](const Moment& now) { now.host.RaiseXid(0, 94); };
  EXPECT_EQ(CauseWith(xid), "xid");
  EXPECT_THAT(Evidence(), Contains("its GPU reported Xid 94 (a contained ECC error), and its peers' did not"));
  EXPECT_EQ(CauseWith(RisingOnGpu("ecc_corrected", 1000)), "memory_errors");
  EXPECT_EQ(CauseWith(RisingOnGpu("ecc_corrected", 1)), "");

  const Change all_ill = Both(xid, Both(Gpu("sm_clock", 1320), Gpu("reasons", 0x20)));
  SetAll(all_ill);
  EXPECT_EQ(CauseWith(all_ill), "") << "it does not differ from its peers";
}

TEST_F(Causes, OfASlowLink) {
  Run({sim::Fault::kSlowLink, kCulprit, 5});
  EXPECT_EQ(CauseWith(Healthy), "");
  ASSERT_EQ(report_.findings[0].kind, "slow_link");
  EXPECT_EQ(CauseWith(Gpu("pcie_width", 4)), "pcie_link");
  EXPECT_THAT(Evidence(), Contains("its GPU's PCIe link has 4 lanes against 16 on its peers"));
  EXPECT_EQ(CauseWith(Gpu("pcie_generation", 1)), "pcie_link");
  EXPECT_EQ(CauseWith([](const Moment& now) { now.host.SetGpu(0, "pcie_generation", now.round == 0 ? 1 : 5); }), "")
      << "it was idle at first";
  EXPECT_EQ(CauseWith(RisingOnGpu("pcie_replays", 500)), "pcie_link");
  EXPECT_EQ(CauseWith(RisingOnGpu("nvlink_errors", 500)), "nvlink_errors");
  EXPECT_EQ(CauseWith(RisingOnPort("mlx5_0", "counters/link_downed", 1)), "port_flapping");
  EXPECT_THAT(Evidence(), Contains(::testing::HasSubstr("port mlx5_0/1 went down")));
  EXPECT_EQ(CauseWith(RisingOnPort("storage", "counters/link_downed", 1)), "") << "the job does not use that port";
  EXPECT_EQ(CauseWith(RisingOnPort("mlx5_0", "counters/symbol_error", 500)), "port_errors");
  EXPECT_EQ(CauseWith([](const Moment& now) { now.host.SetPort("mlx5_0", "rate", "100 Gb/sec (1X NDR)"); }),
            "slow_port");
  EXPECT_THAT(Evidence(), Contains("its host's port mlx5_0/1 runs at 100 Gb/s against 400 on other hosts"));
}

TEST_F(Causes, OfASlowHost) {
  Run({sim::Fault::kSlowHost, kCulprit, 0.8});
  EXPECT_EQ(CauseWith(Healthy), "");
  ASSERT_EQ(report_.findings[0].kind, "slow_host");
  EXPECT_EQ(CauseWith(WaitingForCore(0.4)), "cpu_contention");
  EXPECT_EQ(CauseWith(WaitingForCore(0.02)), "") << "that is too little to explain the delay";
  const Change throttled = [](const Moment& now) {
    now.host.Write("sys/fs/cgroup/pod/cpu.stat", absl::StrCat("throttled_usec ", now.elapsed_ns / 2000));
  };
  EXPECT_EQ(CauseWith(Both(throttled, WaitingForCore(0.4))), "cpu_throttling");
  EXPECT_EQ(CauseWith([](const Moment& now) {
              now.host.Write("proc/100/stat", FakeHost::Stat(now.elapsed_ns / 200'000, 0));
            }),
            "page_faults");
  const Change remote = [](const Moment& now) { now.host.Write("proc/100/task/100/stat", FakeHost::Stat(0, 6)); };
  EXPECT_EQ(CauseWith(remote), "") << "a remote node does not make a host pause";
  // The simulator has no host that is a little slower at every launch.
  for (int index = 0; index < report_.ranks.size(); ++index) {
    for (StepProfile& step : report_.ranks[index].steps) {
      step.paused_ns = 0;
      step.host_busy_ns = index == kCulprit ? 1.2e7 : 1e7;
    }
  }
  Detections found{report_.findings};
  AddCounterCauses({timeline(), report_.ranks, report_.steady.steps}, found);
  EXPECT_EQ(found.findings[0].cause, "remote_numa_node");

  SetAll(WaitingForCore(0.3));
  EXPECT_EQ(CauseWith(WaitingForCore(0.4)), "") << "its peers wait nearly as long";
}

TEST_F(Causes, AHealthyJobGetsNoneButItsHardwareEventsAreWarnedOf) {
  Run({});
  EXPECT_TRUE(Analysed().findings.empty());
  EXPECT_TRUE(report_.warnings.empty());
  EXPECT_EQ(std::ranges::count(report_.not_checked, "unread_counters", &Warning::kind), 0);
  RecordCounters(timeline(), timeline().ranks[2],
                 Both(RisingOnPort("mlx5_0", "counters/link_downed", 1), Gpu("processes", "100 60 7 35")));
  EXPECT_TRUE(Analysed().findings.empty());
  EXPECT_THAT(
      WarningSentences(timeline(), report_),
      ::testing::IsSupersetOf({"Host sim0002, port mlx5_0/1: its link went down and came back. It concerns rank 2.",
                               "Processes outside the job use the GPUs of rank 2, for up to 35% of the time."}));
}

TEST_F(Causes, AProcessThatJoinsAllGpusShowsAgainstTheStepsBeforeIt) {
  ASSERT_OK_AND_ASSIGN(job_, Simulate({.layout = {.dp = 1, .microbatches = 4},
                                       .fault = {.kind = sim::Fault::kSlowGpu, .size = 1, .first_step = 10},
                                       .steps = 20}));
  const auto from_round = [](int first, const char* processes) {
    return [=](const Moment& now) { now.host.SetGpu(0, "processes", now.round < first ? "100 90" : processes); };
  };
  SetAll(from_round(10, "100 50 7 50"), 30);
  ASSERT_EQ(Analysed().findings.size(), 1);
  EXPECT_EQ(report_.findings[0].cause, "shared_gpu");
  EXPECT_NEAR(report_.findings[0].evidence[0].ratio(), 2, 0.1);
  EXPECT_NEAR(report_.findings[0].saving, 1.0 / 3, 0.08);
  SetAll(from_round(10, "100 90 7 0"), 30);
  EXPECT_TRUE(Analysed().findings.empty());
}

TEST_F(Causes, MissingOrWildCountersNameNothingAndAreOwnedUpTo) {
  Run({sim::Fault::kSlowGpu, kCulprit, 0.5});
  const std::filesystem::path part = timeline().capture.parts[timeline().ranks[kCulprit].part].folder;
  ASSERT_OK_AND_ASSIGN(const HostCounters sound, ReadCounters(part));
  std::mt19937_64 random(1);
  for (int round = 0; round < 10; ++round) {
    HostCounters wild = sound;
    for (auto& [key, series] : wild.series) {
      series.samples.resize(random() % (series.samples.size() + 1));
      for (CounterSample& sample : series.samples) sample.value = static_cast<int64_t>(random()) >> (random() % 64);
    }
    ASSERT_OK(WriteCounters(part, wild));
    EXPECT_EQ(Analysed().findings.at(0).ranks.global, std::vector{GlobalRank{kCulprit}});
    EXPECT_FALSE(Evidence().empty());
  }
  std::filesystem::resize_file(CountersPath(part), 60);
  EXPECT_EQ(Analysed().findings.at(0).cause, "");
  EXPECT_THAT(NotCheckedSentences(report_), Contains(::testing::HasSubstr("damaged")));
  std::filesystem::remove(CountersPath(part));
  EXPECT_THAT(NotCheckedSentences(Analysed()), Contains(::testing::HasSubstr("has none for the slow ranks")));
}

}  // namespace
}  // namespace ndtrace
