#include "daemon/node/health/nvml_session.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/limits.h"
#include "daemon/node/health/kernel_files.h"

namespace ndtrace {

absl::StatusOr<std::unique_ptr<NvmlSession>> NvmlSession::Open(const HealthSources& sources) {
  void* library = dlopen(sources.nvml.c_str(), RTLD_LAZY | RTLD_LOCAL);
  if (library == nullptr) return absl::NotFoundError("the daemon cannot load " + sources.nvml);
  std::unique_ptr<NvmlSession> session(new NvmlSession(library));
  nvmlReturn_t result = NDT_NVML(*session, nvmlInit_v2);
  session->initialised_ = result == NVML_SUCCESS;
  unsigned count = 0;
  if (result == NVML_SUCCESS) result = NDT_NVML(*session, nvmlDeviceGetCount_v2, &count);
  if (result != NVML_SUCCESS) {
    const auto describe = reinterpret_cast<decltype(&nvmlErrorString)>(dlsym(library, "nvmlErrorString"));
    return absl::UnavailableError(absl::StrCat("NVML says: ", describe != nullptr ? describe(result) : "nothing"));
  }
  for (unsigned index = 0; index < std::min<size_t>(count, kMaxDevices); ++index) {
    Gpu gpu{};
    char uuid[NVML_DEVICE_UUID_V2_BUFFER_SIZE + 1] = {};
    if (NDT_NVML(*session, nvmlDeviceGetHandleByIndex_v2, index, &gpu.handle) != NVML_SUCCESS ||
        NDT_NVML(*session, nvmlDeviceGetUUID, gpu.handle, uuid, NVML_DEVICE_UUID_V2_BUFFER_SIZE) != NVML_SUCCESS) {
      continue;
    }
    gpu.identity.set_uuid(uuid);
    gpu.identity.set_index(index);
    if (nvmlPciInfo_t pci{}; NDT_NVML(*session, nvmlDeviceGetPciInfo_v3, gpu.handle, &pci) == NVML_SUCCESS) {
      gpu.identity.set_pci_address(absl::StrFormat("%04x:%02x:%02x.0", pci.domain, pci.bus, pci.device));
      const auto node = ReadNumber(sources.sysfs / "bus/pci/devices" / gpu.identity.pci_address() / "numa_node");
      if (node) gpu.identity.set_numa_node(*node);
    }
    session->gpus_.push_back(std::move(gpu));
  }
  return session;
}

NvmlSession::~NvmlSession() {
  if (initialised_) NDT_NVML(*this, nvmlShutdown);
  dlclose(library_);  // The next session may need the library of a newer driver.
}

}  // namespace ndtrace
