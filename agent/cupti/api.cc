#include "agent/cupti/api.h"

#include <dlfcn.h>
#include <link.h>

#include <filesystem>

#include "absl/strings/str_cat.h"
#include "agent/core/driver.h"
#include "base/status.h"

namespace ndtrace::cupti {
namespace {

// CUDA 12.0, whose kernel records have the layout that later ones extend.
constexpr uint32_t kOldestVersion = 18;
constexpr int kOldestMajor = 12;
constexpr int kNewestMajor = 13;

std::filesystem::path FindLoaded(std::string_view prefix) {
  std::vector<std::filesystem::path> loaded;
  dl_iterate_phdr(
      [](dl_phdr_info* info, size_t /*size*/, void* paths) {
        static_cast<decltype(&loaded)>(paths)->emplace_back(info->dlpi_name);
        return 0;
      },
      &loaded);
  for (const std::filesystem::path& path : loaded) {
    if (path.filename().string().starts_with(prefix)) return path;
  }
  return {};
}

std::vector<std::filesystem::path> Candidates(const SearchPath& search) {
  if (std::filesystem::path loaded = FindLoaded("libcupti"); !loaded.empty()) return {loaded};
  if (!search.library.empty()) return {search.library};

  // Beside the CUDA runtime in a toolkit, a conda environment or pip's packages; then the loader's own path.
  std::vector<std::filesystem::path> folders;
  if (const std::filesystem::path runtime = FindLoaded("libcudart").parent_path(); !runtime.empty()) {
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
#define NDT_BIND(name)                                                            \
  api.name = reinterpret_cast<decltype(api.name)>(dlsym(library, "cupti" #name)); \
  if (api.name == nullptr)                                                        \
    return absl::FailedPreconditionError(path + " lacks cupti" #name              \
                                                "; use CUPTI 12 or "              \
                                                "newer");
  NDT_CUPTI_FUNCTIONS(NDT_BIND)
#undef NDT_BIND
  NDT_RETURN_IF_ERROR(api.Check(api.GetVersion(&api.version), "cuptiGetVersion"));
  if (api.version < kOldestVersion) return absl::FailedPreconditionError(path + " is too old; use CUPTI 12 or newer");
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
