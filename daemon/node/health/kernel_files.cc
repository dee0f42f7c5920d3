#include "daemon/node/health/kernel_files.h"

#include <fcntl.h>

#include <algorithm>
#include <array>
#include <charconv>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "base/fd.h"

namespace ndtrace {

std::string ReadKernelFile(const std::filesystem::path& path) {
  const Fd file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  std::array<char, 16 << 10> buffer;
  const ssize_t size = file.valid() ? read(file.get(), buffer.data(), buffer.size()) : 0;
  return std::string(absl::StripAsciiWhitespace(absl::string_view(buffer.data(), std::max<ssize_t>(size, 0))));
}

std::optional<int64_t> LeadingNumber(std::string_view text) {
  // A sum of a few must not overflow.
  constexpr int64_t kLargest = int64_t{1} << 60;
  int64_t number = -1;
  std::from_chars(text.data(), text.data() + text.size(), number);
  return number >= 0 && number <= kLargest ? std::optional(number) : std::nullopt;
}

std::string LineAfter(const std::string& text, std::string_view key) {
  const std::vector<std::string> lines = absl::StrSplit(text, '\n');
  for (const std::string& line : lines) {
    if (line.starts_with(key)) return std::string(absl::StripAsciiWhitespace(line.substr(key.size())));
  }
  return "";
}

std::vector<std::string> NamesIn(const std::filesystem::path& folder) {
  std::vector<std::string> names;
  std::error_code error;
  for (std::filesystem::directory_iterator it(folder, error), end; !error && it != end; it.increment(error)) {
    names.push_back(it->path().filename());
  }
  std::ranges::sort(names);
  return names;
}

}  // namespace ndtrace
