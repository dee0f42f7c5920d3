#include "agent/cupti/api.h"

#include <dlfcn.h>

#include <filesystem>

#include "absl/strings/str_cat.h"
#include "agent/core/driver.h"
#include "agent/core/libraries.h"
#include "base/status.h"

namespace ndtrace::cupti {
namespace {

// CUDA 12.0, whose kernel records have the layout that later ones extend.
constexpr uint32_t kOldestVersion = 18;
constexpr int kOldestMajor = 12;
constexpr int kNewestMajor = 13;

std::vector<std::filesystem::path> Candidates(const SearchPath& search) {
  if (std::filesystem::path loaded = FindLoadedLibrary("libcupti"); !loaded.empty()) return {loaded};
  if (!search.library.empty()) return {search.library};

  // Beside the CUDA runtime in a toolkit, a conda environment or pip's packages; then the loader's own path.
  std::vector<std::filesystem::path> folders;
  if (const std::filesystem::path runtime = FindLoadedLibrary("libcudart").parent_path(); !runtime.empty()) {
    folders = {runtime, runtime / "../../cuda_cupti/lib", runtime / "../extras/CUPTI/lib64"};
  }
  folders.emplace_back();
  for (const std::filesystem::path toolkit : {search.toolkit.c_str(), "/usr/local/cuda"}) {
    if (!toolkit.empty()) folders.insert(folders.end(), {toolkit / "lib64", toolkit / "extras/CUPTI/lib64"});
  }
  const int driver = DriverMajorVersion();
  std::vector<std::filesystem::path> candidates;
  for (const std::filesystem::path& folder : folders) {
    for (int major = driver != 0 ? driver : kNewestMajor; major >= kOldestMajor; --major) {
      candidates.push_back(folder / absl::StrCat("libcupti.so.", major));
    }
  }
  return candidates;
}

absl::StatusOr<Api> Bind(void* library, const std::string& path) {
  Api api;
  const auto too_old = [&] { return absl::FailedPreconditionError(path + " is too old; use CUPTI 12 or newer"); };
#define NDT_BIND(name)                                                            \
  api.name = reinterpret_cast<decltype(api.name)>(dlsym(library, "cupti" #name)); \
  if (api.name == nullptr) return too_old();
  NDT_CUPTI_FUNCTIONS(NDT_BIND)
#undef NDT_BIND
  NDT_RETURN_IF_ERROR(api.Check(api.GetVersion(&api.version), "cuptiGetVersion"));
  if (api.version < kOldestVersion) return too_old();
  return api;
}

}  // namespace

absl::Status Api::Check(CUptiResult result, const char* what) const {
  if (result == CUPTI_SUCCESS) return absl::OkStatus();
  const char* text = nullptr;
  GetResultString(result, &text);
  return absl::InternalError(absl::StrCat(what, " failed: ", text != nullptr ? text : "error", " (", result, ")"));
}

absl::StatusOr<Api> OpenApi(const SearchPath& search) {
  for (const std::filesystem::path& path : Candidates(search)) {
    if (void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL)) return Bind(library, path.string());
  }
  if (!search.library.empty()) return absl::NotFoundError(absl::StrCat("NDTRACE_CUPTI cannot be opened: ", dlerror()));
  return absl::NotFoundError(
      "CUPTI was not found; set NDTRACE_CUPTI to the path of libcupti.so in the job's environment");
}

}  // namespace ndtrace::cupti
