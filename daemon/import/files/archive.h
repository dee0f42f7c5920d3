#pragma once

#include <filesystem>

#include "absl/status/status.h"

namespace ndtrace {

// Whether it is a tar or zip file, by its content. A tar file may be compressed with gzip, bzip2, xz or Zstandard.
bool IsArchive(const std::filesystem::path& path);

// Writes the archive's regular files under `folder`, and nowhere else whatever their names say. Links are left out. An
// error's message follows the archive's name.
absl::Status UnpackArchive(const std::filesystem::path& path, const std::filesystem::path& folder);

}  // namespace ndtrace
