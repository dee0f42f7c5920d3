#include "daemon/node/health/gpu_reader.h"

#include <algorithm>
#include <span>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/text.h"
#include "daemon/node/health/kernel_files.h"
#include "daemon/node/health/nvml_session.h"

namespace ndtrace {

// What the next reading of a GPU is compared with.
struct GpuHistory {
  std::vector<unsigned> nvlinks;                                   // Those that were active at first.
  std::map<std::pair<unsigned, unsigned>, int64_t> nvlink_errors;  // By field and link.
  std::map<std::string_view, int64_t> totals;
  std::set<std::string_view> conditions;
};

namespace {

static_assert(kSlowdownReasons[0].bits ==
                  (nvmlClocksThrottleReasonSwThermalSlowdown | nvmlClocksThrottleReasonHwThermalSlowdown) &&
              kSlowdownReasons[1].bits == nvmlClocksThrottleReasonHwPowerBrakeSlowdown &&
              kSlowdownReasons[2].bits == nvmlClocksThrottleReasonHwSlowdown &&
              kPowerCap.bits == nvmlClocksThrottleReasonSwPowerCap);

constexpr unsigned kMaxGpuProcesses = 512;
// The driver samples the processes' utilization up to once a second.
constexpr int64_t kUtilizationAgeNs = 2 * kSecond;

using GpuValue = std::optional<int64_t>;

// Reads one GPU once.
class GpuPass {
 public:
  GpuPass(const NvmlSession& nvml, const NvmlSession::Gpu& gpu, GpuHistory& history, Readings& readings)
      : nvml_(nvml), gpu_(gpu), history_(history), readings_(readings) {}

// The value of a function whose last argument takes its result.
#define NDT_QUERY(Type, function, ...)                                                                      \
  [&] {                                                                                                     \
    Type value{};                                                                                           \
    const nvmlReturn_t result = NDT_NVML(nvml_, function, gpu_.handle, __VA_ARGS__ __VA_OPT__(, ) & value); \
    lost_ |= result == NVML_ERROR_GPU_IS_LOST;                                                              \
    return result == NVML_SUCCESS ? GpuValue(value) : GpuValue();                                           \
  }()

  // Returns false if the GPU is gone.
  bool ReadClocks() {
    Add(counter::kSmClock, NDT_QUERY(unsigned, nvmlDeviceGetClockInfo, NVML_CLOCK_SM));
    if (Begins("lost", lost_)) AddEvent("gpu_lost", "the driver can no longer reach it");
    if (lost_) return false;
    Add(counter::kMemoryClock, NDT_QUERY(unsigned, nvmlDeviceGetClockInfo, NVML_CLOCK_MEM));
    // Drivers before 535 lack this function's newer name.
    const GpuValue reasons = NDT_QUERY(unsigned long long, nvmlDeviceGetCurrentClocksThrottleReasons);
    Add(counter::kClockReasons, reasons);
    Add(counter::kTemperature, NDT_QUERY(unsigned, nvmlDeviceGetTemperature, NVML_TEMPERATURE_GPU));
    Add(counter::kPower, NDT_QUERY(unsigned, nvmlDeviceGetPowerUsage));
    Add(counter::kPowerLimit, NDT_QUERY(unsigned, nvmlDeviceGetEnforcedPowerLimit));
    // A healthy GPU under load is often at its power limit.
    const int64_t unusual = reasons.value_or(0) & ~kPowerCap.bits;
    const auto* reason =
        std::ranges::find_if(kSlowdownReasons, [&](const ClockReason& each) { return (unusual & each.bits) != 0; });
    if (Begins("throttling", reason != std::end(kSlowdownReasons)))
      AddEvent("throttling", "its clocks are lowered by " + std::string(reason->words));
    return true;
  }

  void ReadMemory() {
    if (nvmlMemory_t memory{}; NDT_NVML(nvml_, nvmlDeviceGetMemoryInfo, gpu_.handle, &memory) == NVML_SUCCESS)
      Add(counter::kMemoryUsed, memory.used);
    const auto errors = [&](nvmlMemoryErrorType_t type) {
      return NDT_QUERY(unsigned long long, nvmlDeviceGetTotalEccErrors, type, NVML_VOLATILE_ECC);
    };
    Add(counter::kCorrectedErrors, errors(NVML_MEMORY_ERROR_TYPE_CORRECTED));
    if (const int64_t more = AddTotal(counter::kUncorrectedErrors, errors(NVML_MEMORY_ERROR_TYPE_UNCORRECTED)))
      AddEvent("memory_errors", Plural(more, "uncorrected ECC error"));
    unsigned corrected = 0, uncorrected = 0, pending = 0, failed = 0;
    if (NDT_NVML(nvml_, nvmlDeviceGetRemappedRows, gpu_.handle, &corrected, &uncorrected, &pending, &failed) !=
        NVML_SUCCESS) {
      return;
    }
    Add(counter::kRemappedRows, int64_t{corrected} + uncorrected);
    if (Begins("remapping failed", failed != 0)) AddEvent("memory_errors", "a row of memory could not be remapped");
    if (Begins("remapping", pending != 0))
      AddEvent("memory_errors", "a row of memory waits for a reset to be remapped");
  }

  void ReadPcie() {
    nvmlUtilization_t busy{};
    if (NDT_NVML(nvml_, nvmlDeviceGetUtilizationRates, gpu_.handle, &busy) == NVML_SUCCESS)
      Add(counter::kUtilization, busy.gpu);
    const GpuValue width = NDT_QUERY(unsigned, nvmlDeviceGetCurrPcieLinkWidth);
    const GpuValue widest = NDT_QUERY(unsigned, nvmlDeviceGetMaxPcieLinkWidth);
    Add(counter::kPcieWidth, width);
    Add(counter::kPcieGeneration, NDT_QUERY(unsigned, nvmlDeviceGetCurrPcieLinkGeneration));
    // An idle GPU may narrow its link to save power.
    if (busy.gpu > 0 && width && widest && Begins("narrow", *width < *widest))
      AddEvent("pcie_link", absl::StrCat("its PCIe link has ", *width, " of ", *widest, " lanes"));
    const int64_t replays = AddTotal(counter::kPcieReplays, NDT_QUERY(unsigned, nvmlDeviceGetPcieReplayCounter));
    if (replays >= kLeastLinkErrors) AddEvent("pcie_link", Plural(replays, "PCIe replay"));
  }

#undef NDT_QUERY

  void ReadNvlinks() {
    // A GPU has the first three up to Hopper. Blackwell has NVML_FI_DEV_NVLINK_COUNT_RCV_ERRORS and
    // NVML_FI_DEV_NVLINK_COUNT_LINK_RECOVERY_EVENTS, which older headers lack.
    constexpr unsigned kReceiveErrors = 208, kRecoveries = 215;
    constexpr unsigned kFields[] = {NVML_FI_DEV_NVLINK_ERROR_DL_REPLAY, NVML_FI_DEV_NVLINK_ERROR_DL_RECOVERY,
                                    NVML_FI_DEV_NVLINK_ERROR_DL_CRC, kReceiveErrors, kRecoveries};
    std::vector<nvmlFieldValue_t> fields;
    for (const unsigned link : history_.nvlinks) {
      for (const unsigned field : kFields) fields.push_back({.fieldId = field, .scopeId = link});
    }
    const int count = fields.size();
    if (count == 0 || NDT_NVML(nvml_, nvmlDeviceGetFieldValues, gpu_.handle, count, fields.data()) != NVML_SUCCESS)
      return;
    for (const nvmlFieldValue_t& field : fields) {
      if (field.nvmlReturn != NVML_SUCCESS) continue;
      // Only differences matter, and a total that wraps around counts as reset.
      history_.nvlink_errors[{field.fieldId, field.scopeId}] =
          field.valueType == NVML_VALUE_TYPE_UNSIGNED_INT ? field.value.uiVal : field.value.ullVal & UINT32_MAX;
    }
    GpuValue total;
    for (const auto& [field, errors] : history_.nvlink_errors) total = total.value_or(0) + errors;
    if (const int64_t more = AddTotal(counter::kNvlinkErrors, total); more >= kLeastLinkErrors)
      AddEvent("nvlink_errors", Plural(more, "NVLink error"));
  }

  void ReadProcesses(const std::filesystem::path& procfs) {
    GpuProcesses processes;
    std::vector<nvmlProcessInfo_t> listed(kMaxGpuProcesses);
    unsigned count = listed.size();
    if (NDT_NVML(nvml_, nvmlDeviceGetComputeRunningProcesses_v3, gpu_.handle, &count, listed.data()) != NVML_SUCCESS)
      return;
    for (const nvmlProcessInfo_t& each : std::span(listed).first(std::min(count, kMaxGpuProcesses))) {
      const bool is_server = ReadKernelFile(procfs / absl::StrCat(each.pid) / "comm").starts_with("nvidia-cuda-mps");
      processes.has_mps_server |= is_server;
      if (!is_server) processes.utilization[each.pid] = 0;
    }
    count = listed.size();
    if (NDT_NVML(nvml_, nvmlDeviceGetMPSComputeRunningProcesses_v3, gpu_.handle, &count, listed.data()) != NVML_SUCCESS)
      count = 0;
    for (const nvmlProcessInfo_t& each : std::span(listed).first(std::min(count, kMaxGpuProcesses))) {
      processes.mps_clients.insert(each.pid);
      processes.utilization[each.pid] = 0;
    }
    // A process that is alone needs no utilization, which is the dearest thing to ask for.
    processes.utilization_known = processes.utilization.size() < 2 || ReadUtilization(processes);
    readings_.gpu_processes[gpu_.identity.uuid()] = std::move(processes);
  }

 private:
  bool ReadUtilization(GpuProcesses& processes) const {
    std::vector<nvmlProcessUtilizationSample_t> samples(kMaxGpuProcesses);
    unsigned count = samples.size();
    const unsigned long long since_us = (absl::GetCurrentTimeNanos() - kUtilizationAgeNs) / kMicrosecond;
    const nvmlReturn_t result =
        NDT_NVML(nvml_, nvmlDeviceGetProcessUtilization, gpu_.handle, samples.data(), &count, since_us);
    if (result != NVML_SUCCESS) return false;
    for (const nvmlProcessUtilizationSample_t& each : std::span(samples).first(std::min(count, kMaxGpuProcesses))) {
      const auto found = processes.utilization.find(each.pid);
      if (found != processes.utilization.end())
        found->second = std::max<int>(found->second, std::min(each.smUtil, 100U));
    }
    return true;
  }

  void Add(const CounterKind& kind, GpuValue value) { readings_.Add({.gpu = gpu_.identity.uuid()}, kind, value); }

  // Returns its rise since the last reading.
  int64_t AddTotal(const CounterKind& kind, GpuValue total) {
    Add(kind, total);
    if (!total || *total < 0) return 0;
    int64_t& last = history_.totals.try_emplace(kind.name, *total).first->second;
    return std::max<int64_t>(*total - std::exchange(last, *total), 0);
  }

  // Whether the condition holds, and did not at the last reading.
  bool Begins(std::string_view condition, bool holds) {
    if (!holds) history_.conditions.erase(condition);
    return holds && history_.conditions.insert(condition).second;
  }

  void AddEvent(const char* kind, const std::string& text) {
    *readings_.AddEvent(kind, text).mutable_gpu() = gpu_.identity;
  }

  const NvmlSession& nvml_;
  const NvmlSession::Gpu& gpu_;
  GpuHistory& history_;
  Readings& readings_;
  bool lost_ = false;
};

std::vector<unsigned> ActiveNvlinks(const NvmlSession& nvml, nvmlDevice_t gpu) {
  std::vector<unsigned> links;
  for (unsigned link = 0; link < NVML_NVLINK_MAX_LINKS; ++link) {
    nvmlEnableState_t state = NVML_FEATURE_DISABLED;
    if (NDT_NVML(nvml, nvmlDeviceGetNvLinkState, gpu, link, &state) == NVML_SUCCESS && state == NVML_FEATURE_ENABLED)
      links.push_back(link);
  }
  return links;
}

}  // namespace

struct GpuReader::Session {
  std::unique_ptr<NvmlSession> nvml;
  std::vector<GpuHistory> histories;  // As NvmlSession::gpus.
};

GpuReader::GpuReader(HealthSources sources) : sources_(std::move(sources)) {}
GpuReader::~GpuReader() = default;

Readings GpuReader::Read(const HealthDemand& demand) {
  if (!demand.has_jobs) {
    session_.reset();
    return {};
  }
  if (!session_) {
    absl::StatusOr<std::unique_ptr<NvmlSession>> nvml = NvmlSession::Open(sources_);
    if (!nvml.ok())
      return {.unread = {absl::StrCat("GPU counters (", nvml.status().message(), ")")}, .pause_ns = kNvmlRetryNs};
    session_ = std::make_unique<Session>(Session{*std::move(nvml)});
    for (const NvmlSession::Gpu& gpu : session_->nvml->gpus())
      session_->histories.push_back({ActiveNvlinks(*session_->nvml, gpu.handle)});
  }
  Readings readings;
  for (size_t i = 0; i < session_->histories.size(); ++i) {
    const NvmlSession::Gpu& gpu = session_->nvml->gpus()[i];
    readings.gpus.push_back(gpu.identity);
    GpuPass pass(*session_->nvml, gpu, session_->histories[i], readings);
    if (!pass.ReadClocks()) continue;
    pass.ReadMemory();
    pass.ReadPcie();
    pass.ReadNvlinks();
    pass.ReadProcesses(sources_.procfs);
  }
  return readings;
}

}  // namespace ndtrace
