#include "agent/core/libraries.h"

#include "agent/core/loaded_object.h"

namespace ndtrace {

std::filesystem::path FindLoadedLibrary(std::string_view prefix) {
  std::filesystem::path found;
  ForEachLoadedObject([&](const LoadedObject& object) {
    if (found.empty() && object.file_name().starts_with(prefix)) found = object.path();
  });
  return found;
}

}  // namespace ndtrace
