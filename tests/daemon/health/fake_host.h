#pragma once

#include <fstream>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "daemon/node/health/readings.h"
#include "tests/support/test_util.h"

namespace ndtrace {

// The files of the fake NVML, and of a sysfs and a procfs. NVML shows the GPUs of the host that was last selected.
class FakeHost {
 public:
  static constexpr uint64_t kStartTicks = 777;

  FakeHost() { Select(); }

  void Select() const { setenv("FAKE_NVML", (root_.path() / "nvml").c_str(), 1); }
  HealthSources sources() const { return {NDTRACE_FAKE_NVML, root_.path() / "sys", root_.path() / "proc"}; }

  void Write(const std::string& name, const auto& text, std::ios::openmode mode = std::ios::trunc) const {
    std::filesystem::create_directories((root_.path() / name).parent_path());
    std::ofstream(root_.path() / name, mode) << text << "\n";
  }
  void Remove(const std::string& name) const { std::filesystem::remove_all(root_.path() / name); }

  void SetGpu(int index, const std::string& name, const auto& value) const {
    Write(absl::StrCat("nvml/", index), absl::StrCat(name, " ", value), std::ios::app);
  }
  void RaiseXid(int index, int xid) const { Write("nvml/xids", absl::StrCat(index, " ", xid), std::ios::app); }

  void SetPort(const std::string& card, const std::string& file, const auto& text) const {
    Write(absl::StrCat("sys/class/infiniband/", card, "/ports/1/", file), text);
  }
  void AddPort(const std::string& card) const {
    SetPort(card, "state", "4: ACTIVE");
    SetPort(card, "rate", "400 Gb/sec (4X NDR)");
    for (const char* file : {"counters/link_downed", "counters/symbol_error", "counters/port_xmit_data"})
      SetPort(card, file, 3);
  }

  static std::string Stat(int64_t major_faults, int cpu) {
    std::vector<int64_t> fields(53);
    fields[12] = major_faults, fields[22] = kStartTicks, fields[39] = cpu;
    return "1 (a) b) S " + absl::StrJoin(fields.begin() + 4, fields.end(), " ");
  }
  void SetThread(int pid, int thread, int64_t running_ns, int64_t waiting_ns) const {
    Write(absl::StrCat("proc/", pid, "/task/", thread, "/schedstat"), absl::StrCat(running_ns, " ", waiting_ns, " 9"));
  }
  // With one thread, in a cgroup of its own.
  void AddProcess(int pid) const {
    Write(absl::StrCat("proc/", pid, "/stat"), Stat(0, 0));
    Write(absl::StrCat("proc/", pid, "/task/", pid, "/stat"), Stat(0, 0));
    SetThread(pid, pid, 1, 1);
    Write(absl::StrCat("proc/", pid, "/cgroup"), "0::/pod/rank");
    Write("sys/fs/cgroup/pod/cpu.stat", "usage_usec 5\nnr_throttled 0\nthrottled_usec 0");
    Write("sys/fs/cgroup/pod/rank/cpu.stat", "usage_usec 5");
    Write("sys/devices/system/node/node0/cpulist", "0-3");
    Write("sys/devices/system/node/node1/cpulist", "4-7");
  }

 private:
  TempFolder root_;
};

}  // namespace ndtrace
