#include "agent/core/environment.h"

#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <forward_list>
#include <string>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "base/clock.h"
#include "base/limits.h"

namespace ndtrace {
namespace {

constexpr size_t kMaxJobNameBytes = 200;
constexpr int kMaxSettings = 160;
constexpr size_t kMaxSettingBytes = 512;

// In order of preference. Under `srun torchrun`, Slurm's rank counts nodes.
constexpr std::pair<std::string_view, std::string_view> kRankVariables[] = {
    {"RANK", "WORLD_SIZE"},
    {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
    {"PMI_RANK", "PMI_SIZE"},
    {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS"},
};
constexpr std::string_view kJobVariables[] = {"SLURM_JOB_ID",        "PBS_JOBID",      "LSB_JOBID",
                                              "TORCHELASTIC_RUN_ID", "PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid",
                                              "RAY_JOB_ID"};
constexpr std::string_view kKeptPrefixes[] = {"NCCL_", "TORCH_NCCL_"};
constexpr std::string_view kKeptVariables[] = {"CUDA_VISIBLE_DEVICES",
                                               "CUDA_DEVICE_MAX_CONNECTIONS",
                                               "CUDA_DEVICE_ORDER",
                                               "CUDA_LAUNCH_BLOCKING",
                                               "CUDA_MODULE_LOADING",
                                               "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE",
                                               "PYTORCH_CUDA_ALLOC_CONF",
                                               "OMP_NUM_THREADS",
                                               "LOCAL_RANK",
                                               "LOCAL_WORLD_SIZE",
                                               "MASTER_ADDR",
                                               "MASTER_PORT",
                                               "SLURM_JOB_ID",
                                               "SLURM_STEP_ID",
                                               "SLURM_JOB_NODELIST",
                                               "TORCHELASTIC_RUN_ID",
                                               "NDTRACE_POD"};

bool IsKept(std::string_view name) {
  const auto mentions = [&](std::string_view word) { return name.find(word) != std::string_view::npos; };
  if (mentions("SECRET") || mentions("TOKEN") || mentions("PASSWORD") || name.ends_with("_KEY")) return false;
  return std::ranges::any_of(kKeptPrefixes, [&](std::string_view prefix) { return name.starts_with(prefix); }) ||
         std::ranges::find(kKeptVariables, name) != std::end(kKeptVariables);
}

bool Assigns(std::string_view entry, std::string_view name) {
  return entry.starts_with(name) && entry.substr(name.size()).starts_with('=');
}

std::string LowerCaseVariable(std::string_view name) { return absl::AsciiStrToLower(std::string(Variable(name))); }

std::string JobName() {
  if (!Variable("NDTRACE_JOB").empty()) return std::string(Variable("NDTRACE_JOB"));
  for (const std::string_view name : kJobVariables) {
    const std::string id = LowerCaseVariable(name);
    if (!id.empty() && id != "none" && id != "null" && id != "default") return std::string(Variable(name));
  }
  if (!Variable("MASTER_ADDR").empty()) {
    return std::string(Variable("MASTER_ADDR")).append(":").append(Variable("MASTER_PORT"));
  }
  // A launcher and its workers share a process group, whose number is unique only within a pid namespace.
  std::string name = absl::StrCat(program_invocation_short_name, "-", getpgrp());
  constexpr ino_t kHostPidNamespace = 0xEFFFFFFC;
  if (struct stat space{}; stat("/proc/self/ns/pid", &space) == 0 && space.st_ino != kHostPidNamespace) {
    absl::StrAppend(&name, "-", absl::Hex(space.st_ino));
  }
  return name;
}

}  // namespace

std::string_view Variable(std::string_view name) {
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    if (Assigns(*entry, name)) return *entry + name.size() + 1;
  }
  return {};
}

std::optional<int> NumberVariable(std::string_view name) {
  const std::string_view text = Variable(name);
  int number = 0;
  if (!absl::SimpleAtoi({text.data(), text.size()}, &number) || number < 0) return std::nullopt;
  return number;
}

bool FlagVariable(std::string_view name) {
  const std::string value = LowerCaseVariable(name);
  return value == "1" || value == "true" || value == "yes" || value == "on";
}

void SetVariable(std::string_view name, std::string_view value) {
  static auto& kept = *new std::forward_list<std::pair<std::string, std::vector<char*>>>;
  auto& [assignment, entries] = kept.emplace_front();
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    if (!Assigns(*entry, name)) entries.push_back(*entry);
  }
  entries.push_back(assignment.append(name).append("=").append(value).data());
  entries.push_back(nullptr);
  __atomic_store_n(&environ, entries.data(), __ATOMIC_RELEASE);
}

LauncherRank ReadLauncherRank() {
  for (const auto& [rank_name, size_name] : kRankVariables) {
    const int rank = NumberVariable(rank_name).value_or(kMaxRanks);
    const int size = NumberVariable(size_name).value_or(-1);
    // A batch script has SLURM_PROCID=0 too, but it is no task of a step.
    if (rank >= kMaxRanks || (rank_name == "SLURM_PROCID" && size < 0)) continue;
    // Ray's workers inherit what srun or mpirun gave `ray start`. Ray Train sets RANK.
    if (rank_name != "RANK" && !Variable("RAY_RAYLET_PID").empty()) break;
    return {rank, size > rank && size <= kMaxRanks ? size : -1};
  }
  return {};
}

pb::Process DescribeProcess() {
  pb::Process process;
  uint64_t instance = MonotonicNs() ^ static_cast<uint64_t>(getpid()) << 40;
  [[maybe_unused]] const ssize_t ignored = getrandom(&instance, sizeof instance, GRND_NONBLOCK);
  process.set_instance(std::max<uint64_t>(instance, 1));
  process.set_job(JobName().substr(0, kMaxJobNameBytes));
  process.set_attempt(NumberVariable("TORCHELASTIC_RESTART_COUNT").value_or(0) +
                      NumberVariable("SLURM_RESTART_COUNT").value_or(0));
  const LauncherRank launcher = ReadLauncherRank();
  if (launcher.rank >= 0) process.set_rank(launcher.rank);
  if (launcher.world_size >= 0) process.set_world_size(launcher.world_size);
  process.set_pid(getpid());
  process.set_command(std::string(program_invocation_short_name).substr(0, kMaxJobNameBytes));
  process.set_time_namespace_offset_ns(TimeNamespaceOffsetNs());
  process.set_agent_version(NDTRACE_VERSION);
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    // The daemon finds the job's hosts by the node list, which is of no use if cut short.
    const size_t limit = Assigns(*entry, "SLURM_JOB_NODELIST") ? kMaxNameBytes : kMaxSettingBytes;
    const std::string text(*entry, strnlen(*entry, limit));
    const size_t equals = text.find('=');
    if (equals == std::string::npos || !IsKept(text.substr(0, equals)) || process.settings_size() == kMaxSettings)
      continue;
    pb::Setting& setting = *process.add_settings();
    setting.set_name(text.substr(0, equals));
    setting.set_value(text.substr(equals + 1));
  }
  return process;
}

}  // namespace ndtrace
