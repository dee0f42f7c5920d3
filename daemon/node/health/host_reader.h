#pragma once

#include "daemon/node/health/readings.h"

namespace ndtrace {

// Reads the scheduler's and the cgroups' counts of the recorded processes, and the host's pressure. It opens no file
// that takes a lock on a process's memory. Not thread-safe.
class HostReader {
 public:
  explicit HostReader(HealthSources sources) : sources_(std::move(sources)) {}

  Readings Read(const HealthDemand& demand, HostTime now);

 private:
  struct Thread {
    uint32_t own_id = 0;  // In the process's pid namespace.
    int64_t running_ns = 0, waiting_ns = 0;
    int64_t blocked_ns = 0;
    HostTime origin{};  // When it would have begun, had it never been blocked before it was first read.
  };
  struct Process {
    std::map<std::string, Thread> threads;  // By their folders' names.
    std::set<uint32_t> sought;              // WatchedProcess::threads at the last scan.
    std::optional<HostTime> scanned_at;
    int64_t others_running_ns = 0, others_waiting_ns = 0;
    std::vector<std::filesystem::path> cgroup_files;
  };

  void ReadProcess(const WatchedProcess& watched, HostTime now, Process& process, Readings& readings) const;
  void ReadThreads(const WatchedProcess& watched, HostTime now, bool scan, Process& process, Readings& readings) const;

  const HealthSources sources_;
  std::map<int64_t, int> node_of_cpu_;
  std::map<uint64_t, Process> processes_;  // By instance.
};

}  // namespace ndtrace
