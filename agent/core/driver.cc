#include "agent/core/driver.h"

#include <cuda.h>
#include <dlfcn.h>

#include <algorithm>
#include <atomic>

#include "absl/strings/escaping.h"
#include "base/limits.h"

namespace ndtrace {
namespace {

void* FindInDriver(const char* name) {
  void* driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  return driver != nullptr ? dlsym(driver, name) : nullptr;
}

template <typename... Arguments>
bool CallDriver(const char* name, Arguments... arguments) {
  const auto function = reinterpret_cast<CUresult (*)(Arguments...)>(FindInDriver(name));
  return function != nullptr && function(arguments...) == CUDA_SUCCESS;
}

}  // namespace

std::optional<std::vector<pb::Device>> DescribeDevices() {
  int count = 0;
  if (!CallDriver("cuDeviceGetCount", &count)) return std::nullopt;
  std::vector<pb::Device> devices(std::clamp<int>(count, 0, kMaxDevices));
  for (int ordinal = 0; ordinal < devices.size(); ++ordinal) {
    devices[ordinal].set_ordinal(ordinal);
    if (CUuuid uuid{}; CallDriver("cuDeviceGetUuid_v2", &uuid, ordinal)) {
      std::string text = absl::BytesToHexString({uuid.bytes, sizeof uuid.bytes});
      for (const int dash : {20, 16, 12, 8}) text.insert(dash, "-");
      devices[ordinal].set_uuid("GPU-" + text);
    }
    constexpr int kNameBytes = 127;
    if (char name[kNameBytes + 1] = {}; CallDriver("cuDeviceGetName", name, kNameBytes, ordinal)) {
      devices[ordinal].set_name(name);
    }
  }
  return devices;
}

bool PingDriver() {
  int count = 0;
  return CallDriver("cuDeviceGetCount", &count);
}

int CountPrimaryContexts() {
  int devices = 0, contexts = 0;
  CallDriver("cuDeviceGetCount", &devices);
  for (CUdevice device = 0; device < devices; ++device) {
    unsigned flags = 0;
    int active = 0;
    contexts += CallDriver("cuDevicePrimaryCtxGetState", device, &flags, &active) && active != 0;
  }
  return contexts;
}

int CurrentDevice() {
  CUdevice device = -1;
  return CallDriver("cuCtxGetDevice", &device) ? device : -1;
}

bool IsCapturing(void* stream) {
  using Query = CUresult(CUstream, CUstreamCaptureStatus*);
  static constinit std::atomic<Query*> found{nullptr};
  Query* query = found.load(std::memory_order_relaxed);
  if (query == nullptr) found = query = reinterpret_cast<Query*>(FindInDriver("cuStreamIsCapturing"));
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  return query != nullptr && query(static_cast<CUstream>(stream), &status) == CUDA_SUCCESS &&
         status != CU_STREAM_CAPTURE_STATUS_NONE;
}

int DriverMajorVersion() {
  int version = 0;
  return CallDriver("cuDriverGetVersion", &version) ? version / 1000 : 0;
}

}  // namespace ndtrace
