#include <cuda.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <glob.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "agent/core/driver.h"
#include "agent/core/libraries.h"
#include "agent/cupti/api.h"
#include "base/fd.h"
#include "base/text.h"
#include "cli/doctor/check.h"
#include "proto/records.h"

namespace ndtrace {
namespace {

constexpr char kInjection[] = "CUDA_INJECTION64_PATH";
constexpr char kNvtxInjection[] = "NVTX_INJECTION64_PATH";
constexpr int kOldestDriver = 12000;
constexpr int kOldestWrappedNccl = 21800;
constexpr int kOldestNcclWithCallEvents = 22800;

std::string Env(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

// -1 if the library has no such function.
template <typename... Arguments>
int CallLibrary(void* library, const char* name, Arguments... arguments) {
  const auto function = reinterpret_cast<int (*)(Arguments...)>(dlsym(library, name));
  return function != nullptr ? function(arguments...) : -1;
}

void* OpenLibrary(const std::string& path) { return dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL); }

// Glob patterns of the folders in which pip and conda put NVIDIA's libraries for the python3 on the PATH.
std::vector<std::string> PythonLibraryFolders() {
  // NOLINTNEXTLINE(bugprone-command-processor): the command is a constant.
  FILE* python = popen(R"(timeout 20 python3 -c 'import sys; print(*(p + "/nvidia/*/lib" for p in sys.path if p), )"
                       R"sh(sys.prefix + "/lib", sep="\n")' </dev/null 2>/dev/null)sh",
                       "r");
  if (python == nullptr) return {};
  std::string text(64 << 10, '\0');
  text.resize(std::fread(text.data(), 1, text.size(), python));
  pclose(python);
  return absl::StrSplit(text, '\n', absl::SkipEmpty());
}

// The last by name, which is the newest, in the first folder that has any.
std::string FindInFolders(const std::vector<std::string>& folders, const char* pattern) {
  for (const std::string& folder : folders) {
    glob_t found{};
    const bool any = glob(absl::StrCat(folder, "/", pattern).c_str(), 0, nullptr, &found) == 0;
    std::string path = any ? found.gl_pathv[found.gl_pathc - 1] : "";
    globfree(&found);
    if (any) return path;
  }
  return "";
}

Check CheckDriver() {
  unsetenv(kInjection);
  void* driver = OpenLibrary("libcuda.so.1");
  if (driver == nullptr) {
    return {"driver", Check::kFailed, dlerror(),
            "Install NVIDIA's driver, or give the container GPUs (docker run --gpus all). A login node needs none"};
  }
  int version = 0;
  CallLibrary(driver, "cuDriverGetVersion", &version);
  const std::string cuda = absl::StrFormat("CUDA %d.%d", version / 1000, version % 1000 / 10);
  const int result = CallLibrary(driver, "cuInit", 0U);
  const std::vector<pb::Device> devices = DescribeDevices().value_or(std::vector<pb::Device>());
  if (result != CUDA_SUCCESS && result != CUDA_ERROR_NO_DEVICE) {
    const char* error = "an error";
    CallLibrary(driver, "cuGetErrorName", result, &error);
    return {"driver", Check::kFailed, absl::StrFormat("cuInit gave %s (%d)", error ? error : "an error", result),
            "See what nvidia-smi says. After a driver's update, reboot"};
  }
  if (devices.empty()) {
    return {"driver", Check::kFailed, cuda + ", but no GPU is visible",
            "Run this inside an allocation with a GPU, and see that CUDA_VISIBLE_DEVICES does not hide it"};
  }
  if (version < kOldestDriver) return {"driver", Check::kFailed, cuda, "Update the driver to one for CUDA 12 or newer"};
  return {"driver", Check::kOk, absl::StrCat(cuda, ", ", Plural(devices.size(), "GPU"), ": ", devices[0].name())};
}

Checks CheckCupti(const std::vector<std::string>& python_folders, bool has_driver) {
  std::string library = Env("NDTRACE_CUPTI");
  if (library.empty()) library = FindInFolders(python_folders, "libcupti.so.[0-9][0-9]");
  const absl::StatusOr<cupti::Api> api = cupti::OpenApi({library, Env("CUDA_HOME")});
  if (!api.ok()) {
    return {{"cupti", Check::kFailed, absl::StrCat(api.status().message()),
             "Activate the job's Python environment, as PyTorch brings CUPTI. Or install that of CUDA 12 or 13, and "
             "set NDTRACE_CUPTI to its libcupti.so"}};
  }
  const std::string found = absl::StrCat(FindLoadedLibrary("libcupti").string(), ", API version ", api->version);
  if (!has_driver) return {{"cupti", Check::kSkipped, found + "; not tried, for lack of a GPU"}};

  Checks checks = {{"cupti", Check::kOk, found}};
  CUpti_SubscriberHandle subscriber = nullptr;
  const auto ignore = [](void*, CUpti_CallbackDomain, CUpti_CallbackId, const void*) {};
  if (api->Subscribe(&subscriber, ignore, nullptr) == CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED) {
    checks.push_back({"profilers", Check::kWarning,
                      "another tool holds CUPTI's callbacks, so operations are joined to kernels by thread and time",
                      "Start the job outside nsys, ncu and cuda-gdb, and with no profiler in LD_PRELOAD"});
  }
  const absl::Status enabled = api->Check(api->ActivityEnable(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL), "kernel tracing");
  if (!enabled.ok()) {
    checks[0] = {"cupti", Check::kFailed, absl::StrCat(found, ": ", enabled.message()),
                 "Use a CUPTI that knows this GPU and is no newer than the driver. A virtual GPU must allow profiling"};
  }
  return checks;
}

// PyTorch's library, if that has NCCL inside: it then names no libnccl.so, and holds NCCL's messages.
std::string FindStaticNccl(const std::vector<std::string>& python_folders) {
  std::vector<std::string> folders;
  for (const std::string& folder : python_folders)
    folders.push_back(absl::StrReplaceAll(folder, {{"/nvidia/*/lib", "/torch/lib"}}));
  const std::string path = FindInFolders(folders, "libtorch_cuda.so");
  const Fd file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  std::error_code error;
  const size_t size = std::filesystem::file_size(path, error);
  void* bytes = error ? MAP_FAILED : mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file.get(), 0);
  if (bytes == MAP_FAILED) return "";
  // The names of the libraries that it needs are near its start.
  const auto holds = [&](std::string_view text) { return memmem(bytes, size, text.data(), text.size()) != nullptr; };
  const bool is_static = !holds("libnccl.so") && holds("NCCL INFO");
  munmap(bytes, size);
  return is_static ? path : "";
}

Check CheckNccl(const std::vector<std::string>& python_folders) {
  if (const std::string torch = FindStaticNccl(python_folders); !torch.empty()) {
    return {"nccl", Check::kWarning,
            "NCCL is linked statically into " + torch +
                ", so its calls cannot be wrapped; operations come from its profiler plugin, which takes 2.23 or newer",
            "NCCL_DEBUG=VERSION prints the version. For one before 2.28, use a PyTorch that loads libnccl.so.2, as "
            "those from PyPI do"};
  }
  const std::string path = FindInFolders(python_folders, "libnccl.so.2");
  void* nccl = OpenLibrary(path.empty() ? "libnccl.so.2" : path);
  int version = 0;
  if (nccl == nullptr || CallLibrary(nccl, "ncclGetVersion", &version) != 0) {
    return {"nccl", Check::kWarning, absl::StrCat("its version is unknown: ", nccl ? "it does not say" : dlerror()),
            "Activate the job's Python environment, or put NCCL on LD_LIBRARY_PATH. If the job has NCCL built in, "
            "NCCL_DEBUG=VERSION prints the version, which should be 2.23 or newer"};
  }
  const std::string found = absl::StrCat(FormatNcclVersion(version), ", ", FindLoadedLibrary("libnccl.so").string());
  const std::string source = Env("NDTRACE_NCCL_SOURCE");
  if (version >= kOldestNcclWithCallEvents && source != "calls")
    return {"nccl", Check::kOk, found + ": operations come from its profiler plugin"};
  if (version < kOldestWrappedNccl) {
    return {"nccl", Check::kWarning, found + ": kernels are timed, but there are no operations, mesh or hang analysis",
            "Use NCCL 2.18 or newer"};
  }
  if (source != "plugin") return {"nccl", Check::kOk, found + ": operations come from its wrapped calls"};
  return {"nccl", Check::kWarning,
          found + ": its calls are not wrapped, and its profiler plugin misses some operations, or all before 2.23",
          "unset NDTRACE_NCCL_SOURCE"};
}

// What the agent, once started, has left of the slots that it shares with other tools.
Checks CheckSlots(const std::string& agent, const std::string& nvtx) {
  Checks checks;
  if (absl::EqualsIgnoreCase(Env("NCCL_PROFILER_PLUGIN"), "none") || Env("NCCL_PROFILER_PLUGIN").empty()) {
    checks.push_back({"profilers", Check::kWarning,
                      "NCCL_PROFILER_PLUGIN is none, so there are no operations from NCCL 2.28 on",
                      "Take it out of the environment, ~/.nccl.conf and /etc/nccl.conf"});
  } else if (!Env("NDTRACE_NCCL_PLUGIN").empty()) {
    checks.push_back({"profilers", Check::kOk, "NCCL's events are passed on to " + Env("NDTRACE_NCCL_PLUGIN")});
  }
  if (std::error_code error; !nvtx.empty() && !std::filesystem::equivalent(nvtx, agent, error)) {
    checks.push_back({"profilers", Check::kWarning, absl::StrCat("NVTX ranges go to ", nvtx, " and are not recorded"),
                      "unset NVTX_INJECTION64_PATH"});
  }
  return checks;
}

Checks CheckAgent(const absl::StatusOr<std::filesystem::path>& own_agent, bool has_driver) {
  const std::string chosen = Env(kInjection);
  const std::string use_own =
      absl::StrCat("export ", kInjection, "=", own_agent.ok() ? own_agent->string() : "/path/to/libagent.so");
  const auto fail = [](const std::string& detail, const std::string& fix) {
    return Checks{{"agent", Check::kFailed, detail, fix}};
  };
  if (chosen.empty() && !own_agent.ok()) return fail(absl::StrCat(own_agent.status().message()), use_own);
  const std::string path = chosen.empty() ? own_agent->string() : chosen;
  void* agent = OpenLibrary(path);
  if (agent == nullptr) {
    const std::string error = dlerror();
    return fail(error, absl::StrContains(error, "GLIBC_") ? "Use glibc 2.28 or newer, and a build made with micromamba"
                                                          : use_own + ", or mount the agent into the container");
  }
  // Beside the site's NCCL plugin, the agent offers only the interfaces which that has.
  const auto offers = [&](int version) {
    return dlsym(agent, absl::StrCat("ncclProfiler_v", version).c_str()) != nullptr;
  };
  if (std::ranges::none_of(std::array{1, 2, 3, 4, 5, 6}, offers) || dlsym(agent, "InitializeInjection") == nullptr) {
    return fail(absl::StrCat(kInjection, " is ", path, ", another tool; the driver loads only one"),
                "Start the job outside that tool, and " + use_own);
  }

  // With no socket to find, it does not show in the daemon as a job.
  setenv("NDTRACE_RUNTIME_DIR", "/dev/null", 1);
  setenv(kInjection, path.c_str(), 1);
  const std::string nvtx = Env(kNvtxInjection);
  for (const char* name : {kNvtxInjection, "NDTRACE_START"}) unsetenv(name);
  has_driver ? CallLibrary(OpenLibrary("libcuda.so.1"), "cuInit", 0U) : CallLibrary(agent, "InitializeInjection");
  // An agent that starts sets this.
  if (Env(kNvtxInjection).empty()) {
    if (!Env("NDTRACE_DISABLE").empty()) return fail("NDTRACE_DISABLE makes it inert", "unset NDTRACE_DISABLE");
    return fail(path + " loads, but was not started", "See that the driver is NVIDIA's own, for CUDA 12 or newer");
  }

  Checks checks = CheckSlots(path, nvtx);
  Check own{"agent", Check::kOk, path + (has_driver ? ", started by the driver" : " loads")};
  if (chosen.empty()) {
    own = {"agent", Check::kWarning, absl::StrCat(own.detail, ", but ", kInjection, " is not set here"),
           use_own + " for jobs. `ndtrace-cli run` and the Slurm prolog set it themselves"};
  } else if (!chosen.starts_with('/')) {
    own = {"agent", Check::kWarning, absl::StrCat(kInjection, " is ", chosen, ", which is no absolute path"), use_own};
  }
  checks.push_back(own);
  return checks;
}

}  // namespace

Checks CheckLibraries(const absl::StatusOr<std::filesystem::path>& own_agent) {
  const std::vector<std::string> python_folders = PythonLibraryFolders();
  Checks checks = CheckInChild("driver", "See what nvidia-smi and dmesg say", [] { return Checks{CheckDriver()}; });
  const bool has_driver = checks[0].state == Check::kOk;
  const auto add = [&](const char* name, const char* fix, const std::function<Checks()>& probe) {
    for (Check& check : CheckInChild(name, fix, probe)) checks.push_back(std::move(check));
  };
  add("cupti", "Set NDTRACE_CUPTI to the libcupti.so of the job's CUDA version", [&] {
    if (has_driver) CheckDriver();
    return CheckCupti(python_folders, has_driver);
  });
  add("nccl", "Install NCCL again", [&] { return Checks{CheckNccl(python_folders)}; });
  add("agent", "Unset CUDA_INJECTION64_PATH for jobs until the library is replaced",
      [&] { return CheckAgent(own_agent, has_driver); });

  if (!Env("KINETO_USE_DAEMON").empty()) {
    checks.push_back({"profilers", Check::kWarning,
                      "KINETO_USE_DAEMON lets dynolog start torch.profiler, which takes CUPTI from a recording",
                      "unset KINETO_USE_DAEMON, or do not trace with both at once"});
  }
  const auto is_about_profilers = [](const Check& check) { return check.name == "profilers"; };
  std::stable_partition(checks.begin(), checks.end(), std::not_fn(is_about_profilers));
  if (!is_about_profilers(checks.back())) {
    checks.push_back(checks.back().state == Check::kFailed
                         ? Check{"profilers", Check::kSkipped, "the agent did not start"}
                         : Check{"profilers", Check::kOk, "none is set up in this environment"});
  }
  return checks;
}

}  // namespace ndtrace
