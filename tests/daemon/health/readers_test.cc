#include <random>

#include "absl/synchronization/notification.h"
#include "daemon/node/health/counter_log.h"
#include "daemon/node/health/events.h"
#include "daemon/node/health/gpu_reader.h"
#include "daemon/node/health/host_reader.h"
#include "daemon/node/health/port_reader.h"
#include "daemon/node/health/reader_thread.h"
#include "daemon/node/health/xid_reader.h"
#include "tests/daemon/health/fake_host.h"

namespace ndtrace {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

const HealthDemand& WithJobs() {
  static const auto& demand = *new HealthDemand{.has_jobs = true};
  return demand;
}

std::optional<int64_t> ValueOf(const Readings& readings, const CounterKind& kind, CounterKey owner) {
  owner.name = kind.name;
  const auto found = std::ranges::find(readings.values, owner, &Readings::Value::key);
  return found != readings.values.end() ? std::optional(found->value) : std::nullopt;
}

std::vector<std::string> EventsOf(const Readings& readings) {
  std::vector<std::string> events;
  for (const pb::HardwareEvent& event : readings.events) events.push_back(event.kind() + ": " + event.text());
  return events;
}

TEST(GpuReader, ReportsEachFaultWhenItBeginsAndLeavesOutWhatIsNotSupported) {
  const FakeHost host;
  host.SetGpu(0, "uuid", "GPU-a");
  host.SetGpu(0, "ecc_uncorrected", 7);
  host.SetGpu(0, "power", -1);
  host.Write("sys/bus/pci/devices/0000:1a:00.0/numa_node", 1);
  GpuReader reader(host.sources());
  const Readings healthy = reader.Read(WithJobs());
  EXPECT_THAT(EventsOf(healthy), IsEmpty());
  EXPECT_EQ(NameGpu(healthy.gpus.at(0)), "GPU 0 (GPU-a, PCI 0000:1a:00.0)");
  EXPECT_EQ(healthy.gpus.at(0).numa_node(), 1);
  EXPECT_EQ(ValueOf(healthy, counter::kMemoryUsed, {.gpu = "GPU-a"}), int64_t{60} << 30);
  EXPECT_EQ(ValueOf(healthy, counter::kPower, {.gpu = "GPU-a"}), std::nullopt);

  const std::tuple<const char*, int, const char*> faults[] = {
      {"reasons", 0x48, "throttling: its clocks are lowered by its temperature"},
      {"ecc_uncorrected", 9, "memory_errors: 2 uncorrected ECC errors"},
      {"remapping_pending", 1, "memory_errors: a row of memory waits for a reset to be remapped"},
      {"pcie_width", 4, "pcie_link: its PCIe link has 4 of 16 lanes"},
      {"pcie_replays", 50, "pcie_link: 50 PCIe replays"},
      {"nvlink_errors", 30, "nvlink_errors: 30 NVLink errors"},
      {"lost", 1, "gpu_lost: the driver can no longer reach it"}};
  for (const auto& [name, value, event] : faults) {
    host.SetGpu(0, name, value);
    EXPECT_THAT(EventsOf(reader.Read(WithJobs())), ElementsAre(event));
    EXPECT_THAT(EventsOf(reader.Read(WithJobs())), IsEmpty()) << name;
  }
}

TEST(GpuReader, SaysWhyItReadsNothingAndTriesAgain) {
  const FakeHost host;
  EXPECT_THAT(GpuReader({.nvml = "/none/libnvidia-ml.so.1"}).Read(WithJobs()).unread,
              ElementsAre("GPU counters (the daemon cannot load /none/libnvidia-ml.so.1)"));
  host.SetGpu(0, "uuid", "GPU-a");
  host.Write("nvml/refused", "");
  GpuReader reader(host.sources());
  EXPECT_THAT(reader.Read(WithJobs()).unread, ElementsAre("GPU counters (NVML says: Driver Not Loaded)"));
  host.Remove("nvml/refused");
  EXPECT_EQ(reader.Read(WithJobs()).gpus.size(), 1);
}

TEST(XidReader, NamesTheGpuAndPassesOverKilledProcesses) {
  const FakeHost host;
  host.SetGpu(0, "xids", -1);
  host.SetGpu(1, "uuid", "GPU-b");
  for (const int xid : {45, 79, 999}) host.RaiseXid(1, xid);
  const Readings readings = XidReader(host.sources()).Read(WithJobs());
  ASSERT_THAT(EventsOf(readings), ElementsAre("xid: Xid 79 (the GPU has fallen off the bus)", "xid: Xid 999"));
  EXPECT_EQ(NameDevice(readings.events[0]), "GPU 1 (GPU-b, PCI 0000:1b:00.0)");
  EXPECT_THAT(readings.unread, ElementsAre(HasSubstr("Xids")));
}

TEST(PortReader, FollowsThePhysicalPortsThatHaveBeenUp) {
  const FakeHost host;
  host.AddPort("mlx5_0");
  host.SetPort("unused", "state", "1: DOWN");
  host.Write("sys/class/net/veth0/operstate", "up");
  for (const auto& [file, text] :
       {std::pair("operstate", "up"), {"device/vendor", ""}, {"speed", "-1"}, {"carrier_down_count", "2"}})
    host.Write(std::string("sys/class/net/eth0/") + file, text);
  PortReader reader(host.sources());
  const Readings first = reader.Read({});
  std::set<std::string> ports;
  for (const Readings::Value& value : first.values) ports.insert(value.key.port);
  EXPECT_THAT(ports, ElementsAre("eth0", "mlx5_0/1"));
  EXPECT_THAT(EventsOf(first), IsEmpty());
  EXPECT_EQ(ValueOf(first, counter::kPortRate, {.port = "mlx5_0/1"}), 400'000);
  EXPECT_EQ(ValueOf(first, counter::kPortSent, {.port = "mlx5_0/1"}), 12);
  EXPECT_EQ(ValueOf(first, counter::kPortRate, {.port = "eth0"}), std::nullopt);

  const auto after = [&](const char* file, const char* text) {
    host.SetPort("mlx5_0", file, text);
    return EventsOf(reader.Read({}));
  };
  EXPECT_THAT(after("counters/link_downed", "4"), ElementsAre("port_down: its link went down and came back"));
  EXPECT_THAT(after("counters/symbol_error", "103"), ElementsAre("port_errors: 100 errors on its link"));
  EXPECT_THAT(after("counters/symbol_error", "N/A (no PMA)"), IsEmpty());
  EXPECT_THAT(after("counters/symbol_error", "103"), IsEmpty());
  EXPECT_THAT(after("rate", "2.5 Gb/sec (1X SDR)"), ElementsAre("slow_port: its rate fell from 400 to 2.5 Gb/s"));
  EXPECT_THAT(after("state", "1: DOWN"), ElementsAre("port_down: its link is down"));
  EXPECT_THAT(after("state", "1: DOWN"), IsEmpty());
  host.Write("sys/class/net/eth0/carrier_down_count", 3);
  EXPECT_EQ(reader.Read({}).events.at(0).port(), "eth0");
}

TEST(HostReader, FindsLaunchingThreadsByTheirIdsInAnotherPidNamespace) {
  const FakeHost host;
  host.AddProcess(500);
  host.Write("proc/500/task/500/status", "Name:\tpython\nNSpid:\t500\t1");
  host.Write("proc/500/task/507/status", "NSpid:\t507\t8");
  host.Write("proc/500/task/507/stat", FakeHost::Stat(0, 5));
  host.Write("proc/pressure/cpu", "some avg10=1.00 avg60=2.00 avg300=3.00 total=42\nfull avg10=0.00 total=1");
  host.SetThread(500, 507, 100, 10);
  host.SetThread(500, 8, 1000, 1000);
  HostReader reader(host.sources());
  host.Write("proc/500/task/8/status", "NSpid:\t8\t9");
  HealthDemand demand{.recorded = {{1, 500, FakeHost::kStartTicks, {8}}}};
  reader.Read(demand, HostTime{kSecond});
  host.SetThread(500, 507, 400, 210);
  const Readings later = reader.Read(demand, HostTime{2 * kSecond});
  const CounterKey thread{.instance = 1, .thread = 8};
  EXPECT_EQ(ValueOf(later, counter::kThreadWaiting, thread), 210);
  EXPECT_EQ(ValueOf(later, counter::kThreadBlocked, thread), kSecond - 500);
  EXPECT_EQ(ValueOf(later, counter::kThreadNumaNode, thread), 1);
  EXPECT_EQ(ValueOf(later, counter::kThreadNumaNode, {.instance = 1, .thread = 1}), 0);
  EXPECT_EQ(ValueOf(later, counter::kOtherThreadsRunning, {.instance = 1}), 1000);
  EXPECT_EQ(ValueOf(later, counter::kCpuPressure, {}), 42'000);
  EXPECT_THAT(later.unread, IsEmpty());

  ++demand.recorded[0].start_ticks;
  EXPECT_EQ(ValueOf(reader.Read(demand, HostTime{3 * kSecond}), counter::kThreadWaiting, thread), std::nullopt)
      << "another process has that pid now";
  demand.recorded[0].start_ticks = 0;
  EXPECT_THAT(reader.Read(demand, HostTime{4 * kSecond}).unread, ElementsAre(HasSubstr("cannot see the processes")));
}

TEST(HostReader, ReadsBothVersionsOfCgroupsAndNoneOutsideItsNamespace) {
  const FakeHost host;
  host.AddProcess(500);
  host.Write("sys/fs/cgroup/pod/cpu.stat", "throttled_usec 3");
  host.Write("sys/fs/cgroup/cpu/job/cpu.stat", "throttled_time 70");
  const std::pair<const char*, std::optional<int64_t>> cases[] = {
      {"0::/pod/rank", 3000}, {"3:cpuset:/x\n2:cpu,cpuacct:/job\n0::/pod", 70}, {"0::/../../pod", std::nullopt}};
  for (const auto& [membership, throttled_ns] : cases) {
    host.Write("proc/500/cgroup", membership);
    const Readings readings =
        HostReader(host.sources()).Read({.recorded = {{1, 500, FakeHost::kStartTicks}}}, HostTime{kSecond});
    EXPECT_EQ(ValueOf(readings, counter::kCgroupThrottled, {.instance = 1}), throttled_ns) << membership;
    EXPECT_EQ(readings.unread.empty(), throttled_ns.has_value());
  }
}

TEST(CounterLog, CountsOnlyStrangersAsOtherProcesses) {
  struct Case {
    const char *processes, *mps_clients;
    int64_t others;
    std::optional<int64_t> utilization;
  };
  // The job has two ranks on the GPU, and the pids 10, 11 and 12. 90 can be recognised as an MPS server, and 91 cannot.
  const Case cases[] = {{"10 40 11 40 12 0", "", 0, 0},
                        {"10 30 11 30 77 35", "", 1, 35},
                        {"90 99", "10 0 11 0", 0, 0},
                        {"91 99 10 0 11 0", "10 0 11 0", 0, 0},
                        {"90 60 77 35", "10 0 11 0", 1, 35},
                        {"90 99", "10 0 11 0 77 0", 1, std::nullopt},
                        {"5010 40 5011 40", "", 0, 0},  // The driver's pids are of another namespace.
                        {"5010 30 5011 30 77 35", "", 1, std::nullopt},
                        {"91 99", "5010 0 5011 0", 0, 0}};
  const FakeHost host;
  host.SetGpu(0, "uuid", "GPU-a");
  host.SetGpu(1, "uuid", "GPU-of-another-job");
  host.Write("proc/90/comm", "nvidia-cuda-mps");
  GpuReader reader(host.sources());
  for (const Case& each : cases) {
    host.SetGpu(0, "processes", each.processes);
    host.SetGpu(0, "mps_clients", each.mps_clients);
    CounterLog log;
    log.Add(reader.Read(WithJobs()), {.pids = {10, 11, 12}, .gpus = {{"GPU-a", 2}}});
    HostCounters counters = log.Counters();
    const auto value_of = [&](const CounterKind& kind) {
      const auto& samples = counters.series[{.name = std::string(kind.name), .gpu = "GPU-a"}].samples;
      return samples.empty() ? std::nullopt : std::optional(samples[0].value);
    };
    EXPECT_EQ(value_of(counter::kOtherProcesses), each.others) << each.processes << "; " << each.mps_clients;
    EXPECT_EQ(value_of(counter::kOtherUtilization), each.utilization) << each.processes << "; " << each.mps_clients;
    for (const auto& [key, series] : counters.series) EXPECT_EQ(key.gpu, "GPU-a");
  }
}

TEST(CounterLog, ThinsALongRecordingEvenlyAndItsFileKeepsEveryValue) {
  std::mt19937_64 random(1);
  CounterLog log;
  std::map<int64_t, int64_t> truth;
  for (int64_t time_ns = kSecond; truth.size() < 20'000; time_ns += 100 * kMillisecond + random() % kMillisecond) {
    Readings readings{.time = HostTime{time_ns}};
    readings.Add({}, counter::kCpuPressure, truth[time_ns] = static_cast<int64_t>(random()));
    log.Add(readings, {});
  }
  const TempFolder part;
  ASSERT_OK(WriteCounters(part.path(), log.Counters()));
  ASSERT_OK_AND_ASSIGN(const HostCounters stored, ReadCounters(part.path()));
  const std::vector<CounterSample>& samples = stored.series.begin()->second.samples;
  EXPECT_THAT(samples.size(), ::testing::AllOf(::testing::Ge(1000), ::testing::Le(2048)));
  EXPECT_EQ(samples.front().time, truth.begin()->first);
  EXPECT_EQ(samples.back().time, truth.rbegin()->first);
  const int64_t mean_gap_ns = (samples.back().time - samples.front().time) / std::ssize(samples);
  for (size_t i = 1; i < samples.size(); ++i) {
    ASSERT_EQ(samples[i].value, truth.at(samples[i].time));
    ASSERT_LE(samples[i].time - samples[i - 1].time, 2 * mean_gap_ns);
  }
}

TEST(HardwareEvents, ARepeatedEventIsPassedOnOnceAMinute) {
  HardwareEvents events;
  std::vector<uint32_t> xids;
  events.Subscribe([&](const pb::HardwareEvent& event) { xids.push_back(event.xid()); });
  for (const auto& [second, xid] : {std::pair(1, 13), {2, 13}, {3, 79}, {62, 13}}) {
    pb::HardwareEvent event;
    event.set_time_ns(second * kSecond);
    event.set_xid(xid);
    events.Publish(event);
  }
  EXPECT_THAT(xids, ElementsAre(13, 79, 13));
}

TEST(ReaderThread, EndsWithoutAReaderThatIsStuck) {
  const auto entered = std::make_shared<absl::Notification>(), freed = std::make_shared<absl::Notification>();
  {
    ReaderThread thread("stuck", [=](const HealthDemand& /*demand*/) {
      entered->Notify();
      freed->WaitForNotification();
      return Readings();
    });
    entered->WaitForNotification();
    thread.SetDemand(WithJobs());
    EXPECT_THAT(thread.Take(), IsEmpty());
  }
  EXPECT_TRUE(ReaderThread::AnyRunning());
  freed->Notify();
  while (ReaderThread::AnyRunning()) std::this_thread::yield();
}

}  // namespace
}  // namespace ndtrace
