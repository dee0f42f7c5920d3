#pragma once

// Reads the small files of sysfs and procfs. Whatever is missing or malformed is empty or unknown.

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace ndtrace {

// Its first 16 KiB, without white space around them.
std::string ReadKernelFile(const std::filesystem::path& path);
// The number that the text begins with, unless it is negative.
std::optional<int64_t> LeadingNumber(std::string_view text);
inline std::optional<int64_t> ReadNumber(const std::filesystem::path& path) {
  return LeadingNumber(ReadKernelFile(path));
}
// The rest of the first line that begins with `key`.
std::string LineAfter(const std::string& text, std::string_view key);
// Sorted.
std::vector<std::string> NamesIn(const std::filesystem::path& folder);

}  // namespace ndtrace
