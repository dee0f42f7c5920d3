#include "agent/core/libraries.h"

#include <link.h>

#include <vector>

namespace ndtrace {

std::filesystem::path FindLoadedLibrary(std::string_view prefix) {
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

}  // namespace ndtrace
