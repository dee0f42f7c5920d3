#pragma once

// Counters over time, as counters.proto stores them.

#include <cstdint>
#include <filesystem>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "base/times.h"
#include "proto/counters.pb.h"

namespace ndtrace {

struct CounterKind {
  std::string_view name;
  bool cumulative = false;
};

// Those that the daemon reads. docs/causes.md describes them.
namespace counter {
inline constexpr CounterKind kThreadRunning{"thread_running_ns", true}, kThreadWaiting{"thread_waiting_ns", true},
    kThreadBlocked{"thread_blocked_ns", true}, kThreadNumaNode{"thread_numa_node"},
    kOtherThreadsRunning{"other_threads_running_ns", true}, kOtherThreadsWaiting{"other_threads_waiting_ns", true},
    kMajorFaults{"major_faults", true}, kCgroupThrottled{"cgroup_throttled_ns", true},
    kCpuPressure{"cpu_pressure_ns", true}, kMemoryPressure{"memory_pressure_ns", true},
    kIoPressure{"io_pressure_ns", true};
inline constexpr CounterKind kSmClock{"sm_clock_mhz"}, kMemoryClock{"memory_clock_mhz"},
    kClockReasons{"clock_event_reasons"}, kTemperature{"temperature_c"}, kPower{"power_mw"},
    kPowerLimit{"power_limit_mw"}, kMemoryUsed{"memory_used_bytes"}, kUtilization{"utilization_percent"},
    kCorrectedErrors{"ecc_corrected_errors", true}, kUncorrectedErrors{"ecc_uncorrected_errors", true},
    kRemappedRows{"remapped_rows", true}, kPcieWidth{"pcie_lanes"}, kPcieGeneration{"pcie_generation"},
    kPcieReplays{"pcie_replays", true}, kNvlinkErrors{"nvlink_errors", true}, kOtherProcesses{"other_processes"},
    kOtherUtilization{"other_processes_utilization_percent"};
inline constexpr CounterKind kPortUp{"port_up"}, kPortRate{"port_rate_mbps"}, kPortDowns{"port_downs", true},
    kPortErrors{"port_errors", true}, kPortSent{"port_sent_bytes", true}, kPortPcieWidth{"port_pcie_lanes"};
}  // namespace counter

// The bits of counter::kClockReasons that tell of a slowdown. They are NVML's.
struct ClockReason {
  int64_t bits;
  std::string_view words;
};
inline constexpr ClockReason kPowerCap{0x4, "its power limit"};
inline constexpr ClockReason kSlowdownReasons[] = {
    {0x20 | 0x40, "its temperature"}, {0x80, "the power brake"}, {0x8, "a hardware slowdown"}, kPowerCap};

// As in pb::CounterSeries.
struct CounterKey {
  auto operator<=>(const CounterKey&) const = default;

  std::string name;
  uint64_t instance = 0;
  uint32_t thread = 0;
  std::string gpu;
  std::string port;
};

struct CounterSample {
  HostTime time{};
  int64_t value = 0;
};

struct CounterSeries {
  bool cumulative = false;
  std::vector<CounterSample> samples;  // In order of time.
};

// What one part has.
struct HostCounters {
  std::map<CounterKey, CounterSeries> series;
  std::map<std::string, pb::GpuIdentity> gpus;  // By UUID.
  std::vector<pb::HardwareEvent> events;
  std::set<std::string> unread;
};

std::filesystem::path CountersPath(const std::filesystem::path& part);
absl::Status WriteCounters(const std::filesystem::path& part, const HostCounters& counters);
// Fails with NotFound if the part has none.
absl::StatusOr<HostCounters> ReadCounters(const std::filesystem::path& part);

// "GPU 3 (GPU-5f1c..., PCI 0000:1b:00.0)", with the whole UUID, or "port mlx5_0/1".
std::string NameGpu(const pb::GpuIdentity& gpu);
std::string NameDevice(const pb::HardwareEvent& event);

}  // namespace ndtrace
