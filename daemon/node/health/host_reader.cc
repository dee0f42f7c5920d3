#include "daemon/node/health/host_reader.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "base/limits.h"
#include "base/text.h"
#include "daemon/node/health/kernel_files.h"

namespace ndtrace {
namespace {

// A recording may hold only a second's steps.
constexpr int64_t kHostPauseNs = 100 * kMillisecond;
// A process has a hundred other threads, so they are read less often.
constexpr int64_t kScanPauseNs = kSecond;
constexpr size_t kMaxLaunchingThreads = 32;

// A field of a `stat` file, counted from 1 as in proc(5). The second is a name that may hold any character.
std::optional<int64_t> FieldOfStat(const std::string& stat, size_t number) {
  const size_t name_end = stat.rfind(") ");
  if (name_end == std::string::npos) return std::nullopt;
  const std::vector<std::string> fields = absl::StrSplit(stat.substr(name_end + 2), ' ');
  return number - 3 < fields.size() ? LeadingNumber(fields[number - 3]) : std::nullopt;
}

std::optional<int64_t> MicrosecondsToNs(std::optional<int64_t> us) {
  return us && *us < INT64_MAX / kMicrosecond ? std::optional(*us * kMicrosecond) : std::nullopt;
}

std::map<int64_t, int> ReadNumaNodes(const std::filesystem::path& sysfs) {
  constexpr int kMaxCpus = 1 << 16;
  std::map<int64_t, int> node_of_cpu;
  for (const std::string& name : NamesIn(sysfs / "devices/system/node")) {
    const std::optional<int64_t> node = name.starts_with("node") ? LeadingNumber(name.substr(4)) : std::nullopt;
    if (!node) continue;
    const std::string list = ReadKernelFile(sysfs / "devices/system/node" / name / "cpulist");
    for (const int cpu : ParseNumberList(list, kMaxCpus).value_or(std::vector<int>())) node_of_cpu[cpu] = *node;
  }
  return node_of_cpu;
}

// The files cpu.stat of a process's cgroup and of those above it, any of which may have the limit. There are none if
// the cgroup lies outside the daemon's cgroup namespace.
std::vector<std::filesystem::path> CgroupFiles(const std::string& membership, const std::filesystem::path& sysfs) {
  std::filesystem::path folder = sysfs / "fs/cgroup";
  std::string path = LineAfter(membership, "0::");
  for (const absl::string_view line : absl::StrSplit(membership, '\n')) {
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() < 3 || ("," + fields[1] + ",").find(",cpu,") == std::string::npos) continue;
    folder = sysfs / "fs/cgroup/cpu";  // Version 1.
    path = fields[2];
  }
  if (path.empty()) return {};
  std::vector<std::filesystem::path> files = {folder / "cpu.stat"};
  for (const absl::string_view name : absl::StrSplit(path, '/', absl::SkipEmpty())) {
    if (name == "..") return {};
    folder /= std::string(name);
    files.push_back(folder / "cpu.stat");
  }
  return files;
}

std::optional<int64_t> ThrottledNs(const std::vector<std::filesystem::path>& files) {
  std::optional<int64_t> total_ns;
  for (const std::filesystem::path& file : files) {
    const std::string stat = ReadKernelFile(file);
    if (stat.empty()) continue;
    // A cgroup without the CPU controller has neither line, and no limit.
    const std::optional<int64_t> own_ns = std::max(MicrosecondsToNs(LeadingNumber(LineAfter(stat, "throttled_usec "))),
                                                   LeadingNumber(LineAfter(stat, "throttled_time ")));
    if (total_ns.value_or(0) > INT64_MAX - own_ns.value_or(0)) return std::nullopt;
    total_ns = total_ns.value_or(0) + own_ns.value_or(0);
  }
  return total_ns;
}

std::optional<int64_t> PressureNs(const std::filesystem::path& file) {
  const std::string line = LineAfter(ReadKernelFile(file), "some ");
  return MicrosecondsToNs(LeadingNumber(line.substr(line.rfind('=') + 1)));
}

uint32_t OwnThreadId(const std::filesystem::path& task) {
  const std::string ids = LineAfter(ReadKernelFile(task / "status"), "NSpid:");
  return LeadingNumber(ids.empty() ? task.filename().string() : ids.substr(ids.rfind('\t') + 1)).value_or(0);
}

}  // namespace

Readings HostReader::Read(const HealthDemand& demand, HostTime now) {
  std::map<uint64_t, Process> earlier = std::exchange(processes_, {});
  if (demand.recorded.empty()) return {};
  if (earlier.empty()) node_of_cpu_ = ReadNumaNodes(sources_.sysfs);
  Readings readings{.pause_ns = kHostPauseNs};
  for (const WatchedProcess& watched : demand.recorded)
    ReadProcess(watched, now, processes_[watched.instance] = std::move(earlier[watched.instance]), readings);
  readings.Add({}, counter::kCpuPressure, PressureNs(sources_.procfs / "pressure/cpu"));
  readings.Add({}, counter::kMemoryPressure, PressureNs(sources_.procfs / "pressure/memory"));
  readings.Add({}, counter::kIoPressure, PressureNs(sources_.procfs / "pressure/io"));
  return readings;
}

void HostReader::ReadProcess(const WatchedProcess& watched, HostTime now, Process& process, Readings& readings) const {
  constexpr size_t kMajorFaultsField = 12, kStartTimeField = 22;
  if (watched.start_ticks == 0) {
    readings.unread.emplace_back("the threads' times (the daemon cannot see the processes in /proc)");
    return;
  }
  const std::filesystem::path folder = sources_.procfs / absl::StrCat(watched.pid);
  const std::string stat = ReadKernelFile(folder / "stat");
  if (FieldOfStat(stat, kStartTimeField) != static_cast<int64_t>(watched.start_ticks)) return;  // It has ended.
  const bool scan =
      !process.scanned_at || now - *process.scanned_at >= kScanPauseNs || process.sought != watched.threads;
  if (scan) {
    const std::string membership = ReadKernelFile(folder / "cgroup");
    process.cgroup_files = CgroupFiles(membership, sources_.sysfs);
    if (!membership.empty() && !ThrottledNs(process.cgroup_files))
      readings.unread.emplace_back("CPU limits (the daemon cannot see the job's cgroup)");
  }
  readings.Add({.instance = watched.instance}, counter::kMajorFaults, FieldOfStat(stat, kMajorFaultsField));
  readings.Add({.instance = watched.instance}, counter::kCgroupThrottled, ThrottledNs(process.cgroup_files));
  ReadThreads(watched, now, scan, process, readings);
  process.sought = watched.threads;
  if (scan) process.scanned_at = now;
}

void HostReader::ReadThreads(const WatchedProcess& watched, HostTime now, bool scan, Process& process,
                             Readings& readings) const {
  constexpr size_t kCpuField = 39;
  const std::string main_thread = absl::StrCat(watched.pid);
  const std::filesystem::path tasks = sources_.procfs / main_thread / "task";
  if (scan) {
    const std::vector<std::string> names = NamesIn(tasks);
    std::erase_if(process.threads, [&](const auto& each) { return !std::ranges::binary_search(names, each.first); });
    for (const std::string& name : names) {
      if (process.threads.size() < kMaxThreads && !process.threads.contains(name))
        process.threads[name].own_id = OwnThreadId(tasks / name);
    }
  }
  size_t launching = 0;
  bool any_read = false;
  for (auto& [name, thread] : process.threads) {
    const bool launches =
        name == main_thread || (watched.threads.contains(thread.own_id) && ++launching <= kMaxLaunchingThreads);
    if (!launches && !scan) continue;
    const std::string times = ReadKernelFile(tasks / name / "schedstat");
    const int64_t running_ns = LeadingNumber(times).value_or(0);
    const int64_t waiting_ns = LeadingNumber(times.substr(times.find(' ') + 1)).value_or(0);
    if (running_ns == 0 && waiting_ns == 0) continue;  // It has ended, or this kernel does not count.
    any_read = true;
    if (thread.origin == HostTime{}) thread.origin = now - running_ns - waiting_ns;
    const int64_t ran_ns = running_ns - std::exchange(thread.running_ns, running_ns);
    const int64_t waited_ns = waiting_ns - std::exchange(thread.waiting_ns, waiting_ns);
    if (!launches) {
      process.others_running_ns += ran_ns;
      process.others_waiting_ns += waited_ns;
      continue;
    }
    // The kernel adds a wait only when it ends, so until then it counts as blocked.
    thread.blocked_ns = std::max(thread.blocked_ns, now - thread.origin - running_ns - waiting_ns);
    const CounterKey owner{.instance = watched.instance, .thread = thread.own_id};
    readings.Add(owner, counter::kThreadRunning, running_ns);
    readings.Add(owner, counter::kThreadWaiting, waiting_ns);
    readings.Add(owner, counter::kThreadBlocked, thread.blocked_ns);
    const auto node = node_of_cpu_.find(FieldOfStat(ReadKernelFile(tasks / name / "stat"), kCpuField).value_or(-1));
    if (node != node_of_cpu_.end()) readings.Add(owner, counter::kThreadNumaNode, node->second);
  }
  if (scan && any_read) {
    readings.Add({.instance = watched.instance}, counter::kOtherThreadsRunning, process.others_running_ns);
    readings.Add({.instance = watched.instance}, counter::kOtherThreadsWaiting, process.others_waiting_ns);
  } else if (scan && !ReadKernelFile(tasks / main_thread / "stat").empty()) {
    readings.unread.emplace_back("the threads' times (this kernel has no schedstat)");
  }
}

}  // namespace ndtrace
