// NVML for the GPUs that the folder $FAKE_NVML describes. Every call reads its files anew.
//
//   0, 1, ...   a GPU's lines of "NAME VALUE...", of which the last counts. The names are in the functions below. A
//   number
//               that is not stated is a healthy GPU's, and -1 is not supported. "lost 1" takes the GPU off the bus.
//   xids        lines of "GPU XID", each of which is reported once
//   stuck       while it exists, no GPU's counters are returned; with the line "init 1", nvmlInit does not return
//   either refused     while it exists, nvmlInit fails log         gains the lines "init", "shutdown" and "stuck"
#include <nvml.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <sstream>
#include <string>
#include <vector>

struct nvmlEventSet_st {
  size_t reported;
};

namespace {

std::string PathOf(const std::string& name) { return std::getenv("FAKE_NVML") + ("/" + name); }
bool Exists(const std::string& name) { return access(PathOf(name).c_str(), F_OK) == 0; }
void Log(const char* line) { std::ofstream(PathOf("log"), std::ios::app) << line << std::endl; }

std::vector<std::string> LinesOf(const std::string& name) {
  std::vector<std::string> lines;
  std::ifstream file(PathOf(name));
  for (std::string line; std::getline(file, line);) lines.push_back(line);
  return lines;
}

std::string Setting(const std::string& file, const std::string& name) {
  std::string value;
  for (const std::string& line : LinesOf(file)) {
    if (line.starts_with(name + " ")) value = line.substr(name.size() + 1);
  }
  return value;
}

void WaitWhileStuck() {
  if (Exists("stuck")) Log("stuck");
  while (Exists("stuck")) usleep(10'000);
}

char handles[64];
nvmlDevice_t HandleOf(unsigned index) { return reinterpret_cast<nvmlDevice_t>(handles + index); }
unsigned IndexOf(nvmlDevice_t device) { return reinterpret_cast<char*>(device) - handles; }
std::string Setting(nvmlDevice_t device, const std::string& name) {
  return Setting(std::to_string(IndexOf(device)), name);
}

template <typename T>
nvmlReturn_t Get(nvmlDevice_t device, const char* name, int64_t healthy, T* result) {
  WaitWhileStuck();
  if (Setting(device, "lost") == "1") return NVML_ERROR_GPU_IS_LOST;
  const std::string stated = Setting(device, name);
  if (stated == "-1") return NVML_ERROR_NOT_SUPPORTED;
  *result = static_cast<T>(stated.empty() ? healthy : std::stoll(stated));
  return NVML_SUCCESS;
}

// The setting holds pairs of a pid and its utilization.
template <typename Entry>
nvmlReturn_t ListProcesses(nvmlDevice_t device, const char* name, unsigned* count, Entry* entries) {
  std::istringstream words(Setting(device, name));
  unsigned listed = 0;
  for (unsigned pid = 0, percent = 0; words >> pid >> percent; ++listed) {
    if (listed == *count) return NVML_ERROR_INSUFFICIENT_SIZE;
    entries[listed] = {.pid = pid};
    if constexpr (requires { entries->smUtil; }) entries[listed].smUtil = percent;
  }
  *count = listed;
  return NVML_SUCCESS;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
nvmlReturn_t nvmlInit_v2() {
  if (Setting("stuck", "init") == "1") WaitWhileStuck();
  if (Exists("refused")) return NVML_ERROR_DRIVER_NOT_LOADED;
  Log("init");
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlShutdown() {
  Log("shutdown");
  return NVML_SUCCESS;
}

const char* nvmlErrorString(nvmlReturn_t /*result*/) { return "Driver Not Loaded"; }

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned* count) {
  for (*count = 0; Exists(std::to_string(*count));) ++*count;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t* device) {
  *device = HandleOf(index);
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t device, char* uuid, unsigned length) {
  std::snprintf(uuid, length, "%s", Setting(device, "uuid").c_str());
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetPciInfo_v3(nvmlDevice_t device, nvmlPciInfo_t* pci) {
  *pci = {.bus = 0x1a + IndexOf(device)};
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetClockInfo(nvmlDevice_t device, nvmlClockType_t type, unsigned* clock) {
  return type == NVML_CLOCK_SM ? Get(device, "sm_clock", 1980, clock) : Get(device, "memory_clock", 2619, clock);
}

nvmlReturn_t nvmlDeviceGetCurrentClocksThrottleReasons(nvmlDevice_t device, unsigned long long* reasons) {
  return Get(device, "reasons", nvmlClocksThrottleReasonSwPowerCap, reasons);
}

nvmlReturn_t nvmlDeviceGetTemperature(nvmlDevice_t device, nvmlTemperatureSensors_t /*sensor*/, unsigned* degrees) {
  return Get(device, "temperature", 60, degrees);
}

nvmlReturn_t nvmlDeviceGetPowerUsage(nvmlDevice_t device, unsigned* power) {
  return Get(device, "power", 690'000, power);
}

nvmlReturn_t nvmlDeviceGetEnforcedPowerLimit(nvmlDevice_t device, unsigned* limit) {
  return Get(device, "power_limit", 700'000, limit);
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t* memory) {
  return Get(device, "memory_used", int64_t{60} << 30, &memory->used);
}

nvmlReturn_t nvmlDeviceGetTotalEccErrors(nvmlDevice_t device, nvmlMemoryErrorType_t type,
                                         nvmlEccCounterType_t /*since*/, unsigned long long* count) {
  return Get(device, type == NVML_MEMORY_ERROR_TYPE_CORRECTED ? "ecc_corrected" : "ecc_uncorrected", 0, count);
}

nvmlReturn_t nvmlDeviceGetRemappedRows(nvmlDevice_t device, unsigned* corrected, unsigned* uncorrected,
                                       unsigned* pending, unsigned* failed) {
  *corrected = *failed = 0;
  Get(device, "remapping_pending", 0, pending);
  return Get(device, "remapped_rows", 0, uncorrected);
}

nvmlReturn_t nvmlDeviceGetUtilizationRates(nvmlDevice_t device, nvmlUtilization_t* utilization) {
  return Get(device, "utilization", 100, &utilization->gpu);
}

nvmlReturn_t nvmlDeviceGetCurrPcieLinkWidth(nvmlDevice_t device, unsigned* width) {
  return Get(device, "pcie_width", 16, width);
}

nvmlReturn_t nvmlDeviceGetMaxPcieLinkWidth(nvmlDevice_t device, unsigned* width) {
  return Get(device, "max_pcie_width", 16, width);
}

nvmlReturn_t nvmlDeviceGetCurrPcieLinkGeneration(nvmlDevice_t device, unsigned* generation) {
  return Get(device, "pcie_generation", 5, generation);
}

nvmlReturn_t nvmlDeviceGetPcieReplayCounter(nvmlDevice_t device, unsigned* count) {
  return Get(device, "pcie_replays", 0, count);
}

nvmlReturn_t nvmlDeviceGetNvLinkState(nvmlDevice_t device, unsigned link, nvmlEnableState_t* state) {
  return link < 2 ? Get(device, "nvlink_state", NVML_FEATURE_ENABLED, state) : NVML_ERROR_INVALID_ARGUMENT;
}

nvmlReturn_t nvmlDeviceGetFieldValues(nvmlDevice_t device, int count, nvmlFieldValue_t* values) {
  std::for_each(values, values + count, [&](nvmlFieldValue_t& field) {
    field.valueType = NVML_VALUE_TYPE_UNSIGNED_LONG_LONG;
    field.nvmlReturn = field.fieldId == NVML_FI_DEV_NVLINK_ERROR_DL_CRC && field.scopeId == 1
                           ? Get(device, "nvlink_errors", 0, &field.value.ullVal)
                           : NVML_ERROR_NOT_SUPPORTED;
  });
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetComputeRunningProcesses_v3(nvmlDevice_t device, unsigned* count, nvmlProcessInfo_t* infos) {
  return ListProcesses(device, "processes", count, infos);
}

nvmlReturn_t nvmlDeviceGetMPSComputeRunningProcesses_v3(nvmlDevice_t device, unsigned* count,
                                                        nvmlProcessInfo_t* infos) {
  return ListProcesses(device, "mps_clients", count, infos);
}

nvmlReturn_t nvmlDeviceGetProcessUtilization(nvmlDevice_t device, nvmlProcessUtilizationSample_t* samples,
                                             unsigned* count, unsigned long long /*since_us*/) {
  return ListProcesses(device, "processes", count, samples);
}

nvmlReturn_t nvmlEventSetCreate(nvmlEventSet_t* set) {
  *set = new nvmlEventSet_st{};
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceRegisterEvents(nvmlDevice_t device, unsigned long long types, nvmlEventSet_t /*set*/) {
  return types == nvmlEventTypeXidCriticalError && Setting(device, "xids") != "-1" ? NVML_SUCCESS
                                                                                   : NVML_ERROR_NOT_SUPPORTED;
}

nvmlReturn_t nvmlEventSetWait_v2(nvmlEventSet_t set, nvmlEventData_t* data, unsigned timeout_ms) {
  const std::vector<std::string> lines = LinesOf("xids");
  if (set->reported >= lines.size()) {
    usleep(1000 * std::min(timeout_ms, 20U));
    return NVML_ERROR_TIMEOUT;
  }
  unsigned index = 0;
  std::istringstream(lines[set->reported++]) >> index >> data->eventData;
  data->device = HandleOf(index);
  data->eventType = nvmlEventTypeXidCriticalError;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlEventSetFree(nvmlEventSet_t set) {
  delete set;
  return NVML_SUCCESS;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
