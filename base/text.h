#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "base/ranks.h"

namespace ndtrace {

// Valid UTF-8 that cannot steer a terminal: controls, bidirectional overrides and invalid bytes become \xNN.
std::string Printable(std::string_view text);

// In quotes, as JSON. The text must be printable.
std::string JsonString(std::string_view text);

// As one printable word that bash and zsh read back as the same bytes.
std::string ShellWord(std::string_view text);

// The C++ name behind a mangled symbol; any other text comes back as it is.
std::string Demangle(const std::string& symbol);

// "1.25 ms", "3.1 MiB", "31%".
std::string FormatDuration(int64_t ns);
std::string FormatBytes(double bytes);
std::string FormatShare(double share);

// "1 rank", "3 ranks".
std::string Plural(uint64_t count, std::string_view noun);

// "a, b, c", or "a, b, ... (40 in all)" if there are more than `most`.
std::string ListSome(const std::vector<std::string>& names, size_t most = 16);

// "0-3,8" to numbers, sorted and without repeats, and back. No number may reach `limit`.
absl::StatusOr<std::vector<int>> ParseNumberList(std::string_view text, int limit);
std::string FormatNumberList(std::vector<int> numbers);
template <RankNumber T>
std::string FormatNumberList(const std::vector<T>& ranks) {
  return FormatNumberList(std::vector<int>(ranks.begin(), ranks.end()));
}

}  // namespace ndtrace
