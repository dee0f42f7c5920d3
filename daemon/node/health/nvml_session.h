#pragma once

#include <dlfcn.h>
#include <nvml.h>

#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "daemon/node/health/readings.h"

// Calls a function of nvml.h, by its full name with any version. One that this driver lacks fails like any other.
#define NDT_NVML(session, function, ...) (session).Call<decltype(function)>(#function __VA_OPT__(, ) __VA_ARGS__)

namespace ndtrace {

// NVML, opened at run time. While a session lives the driver cannot be unloaded, nor a GPU reset. Any call may take for
// ever if the driver is stuck.
class NvmlSession {
 public:
  struct Gpu {
    nvmlDevice_t handle;
    pb::GpuIdentity identity;
  };

  static absl::StatusOr<std::unique_ptr<NvmlSession>> Open(const HealthSources& sources);
  NvmlSession(const NvmlSession&) = delete;
  NvmlSession& operator=(const NvmlSession&) = delete;
  ~NvmlSession();

  template <typename Function, typename... Arguments>
  nvmlReturn_t Call(const char* name, Arguments... arguments) const {
    auto* const function = reinterpret_cast<Function*>(dlsym(library_, name));
    return function != nullptr ? function(arguments...) : NVML_ERROR_FUNCTION_NOT_FOUND;
  }

  // Those that the daemon may use.
  const std::vector<Gpu>& gpus() const { return gpus_; }

 private:
  explicit NvmlSession(void* library) : library_(library) {}

  void* const library_;
  bool initialised_ = false;
  std::vector<Gpu> gpus_;
};

// How long to wait after NVML could not be opened.
inline constexpr int64_t kNvmlRetryNs = 10 * kSecond;

}  // namespace ndtrace
