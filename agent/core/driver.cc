#include "agent/core/driver.h"

#include <cuda.h>
#include <dlfcn.h>

#include <algorithm>

#include "absl/strings/escaping.h"
#include "base/limits.h"

namespace ndtrace {
namespace {

template <typename... Arguments>
bool CallDriver(const char* name, Arguments... arguments) {
  void* driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  const auto function = reinterpret_cast<CUresult (*)(Arguments...)>(driver ? dlsym(driver, name) : nullptr);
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

int CurrentDevice() {
  CUdevice device = -1;
  return CallDriver("cuCtxGetDevice", &device) ? device : -1;
}

int DriverMajorVersion() {
  int version = 0;
  return CallDriver("cuDriverGetVersion", &version) ? version / 1000 : 0;
}

}  // namespace ndtrace
