#pragma once

// What the readers of GPUs, ports and processes are asked for, and what they return.

#include <sys/types.h>

#include <filesystem>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/clock.h"
#include "daemon/store/counters.h"

namespace ndtrace {

// Where the readers look.
struct HealthSources {
  std::string nvml = "libnvidia-ml.so.1";
  std::filesystem::path sysfs = "/sys";
  std::filesystem::path procfs = "/proc";
};

struct WatchedProcess {
  uint64_t instance = 0;
  pid_t pid = 0;               // In the daemon's pid namespace.
  uint64_t start_ticks = 0;    // 0 if the daemon cannot see it.
  std::set<uint32_t> threads;  // Those that have launched work, in the process's own pid namespace.
};

struct HealthDemand {
  bool has_jobs = false;
  std::vector<WatchedProcess> recorded;
};

// The processes that have a context on one GPU, without an MPS server that could be recognised.
struct GpuProcesses {
  std::map<pid_t, int> utilization;  // In percent, by the pid that the driver gives.
  bool utilization_known = false;
  std::set<pid_t> mps_clients;  // The driver counts their work as their server's.
  bool has_mps_server = false;  // Whether one was recognised.
};

// The result of reading one source once.
struct Readings {
  struct Value {
    CounterKey key;
    bool cumulative;
    int64_t value;
  };

  // `owner` is a key without its name. An unknown value is left out.
  void Add(CounterKey owner, const CounterKind& kind, std::optional<int64_t> value) {
    owner.name = kind.name;
    if (value) values.push_back({std::move(owner), kind.cumulative, *value});
  }
  pb::HardwareEvent& AddEvent(const char* kind, const std::string& text) {
    pb::HardwareEvent& event = events.emplace_back();
    event.set_kind(kind);
    event.set_text(text);
    return event;
  }

  HostTime time{};  // The caller sets this, and the events' times.
  std::vector<Value> values;
  std::vector<pb::GpuIdentity> gpus;
  std::map<std::string, GpuProcesses> gpu_processes;  // By UUID.
  std::vector<pb::HardwareEvent> events;
  std::vector<std::string> unread;  // See pb::Counters.
  int64_t pause_ns = kSecond;       // Until the next reading.
};

// A healthy link corrects an error now and then. This many between two readings make an event.
inline constexpr int64_t kLeastLinkErrors = 10;

}  // namespace ndtrace
