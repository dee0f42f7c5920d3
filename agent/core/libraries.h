#pragma once

#include <filesystem>
#include <string_view>

namespace ndtrace {

// The first library of this process whose file name begins with `prefix`. Empty if there is none.
std::filesystem::path FindLoadedLibrary(std::string_view prefix);

}  // namespace ndtrace
