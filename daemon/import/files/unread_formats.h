#pragma once

#include <filesystem>
#include <optional>
#include <string_view>

#include "absl/status/status.h"

namespace ndtrace {

// The refusal of a file that some known tool wrote, and that no importer reads. `head` is its first bytes, unpacked.
std::optional<absl::Status> RefuseKnownFormat(const std::filesystem::path& path, std::string_view head);

}  // namespace ndtrace
