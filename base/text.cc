#include "base/text.h"

#include <cxxabi.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <memory>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"

namespace ndtrace {
namespace {

// The length of the harmless character that `text` starts with, or 0.
size_t HarmlessPrefix(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text[0]);
  if (lead < 0x80) return lead >= 0x20 && lead != 0x7f ? 1 : 0;
  const size_t length = lead >= 0xf0 ? 4 : lead >= 0xe0 ? 3 : 2;
  if (lead < 0xc2 || lead > 0xf4 || text.size() < length) return 0;
  uint32_t code = lead & (0x7f >> length);
  for (size_t i = 1; i < length; ++i) {
    if ((text[i] & 0xc0) != 0x80) return 0;
    code = code << 6 | (text[i] & 0x3f);
  }
  constexpr uint32_t kSmallest[] = {0, 0, 0xa0, 0x800, 0x10000};
  const bool invalid = code < kSmallest[length] || code > 0x10ffff || (code >= 0xd800 && code <= 0xdfff);
  const bool steers = (code >= 0x2028 && code <= 0x202e) || (code >= 0x2066 && code <= 0x2069);
  return invalid || steers ? 0 : length;
}

std::string ThreeDigits(double value, std::string_view unit) {
  const double size = std::abs(value);
  return absl::StrFormat("%.*f %s", size >= 99.95 ? 0 : size >= 9.995 ? 1 : 2, value, unit);
}

}  // namespace

std::string Printable(std::string_view text) {
  std::string result;
  result.reserve(text.size());
  while (!text.empty()) {
    const size_t length = HarmlessPrefix(text);
    if (length == 0) absl::StrAppendFormat(&result, "\\x%02x", static_cast<unsigned char>(text[0]));
    result.append(text.substr(0, length));
    text.remove_prefix(std::max<size_t>(length, 1));
  }
  return result;
}

// Printable text has no control characters, so these two are all that JSON needs escaped.
std::string JsonString(std::string_view text) {
  return absl::StrCat("\"", absl::StrReplaceAll(std::string(text), {{"\\", "\\\\"}, {"\"", "\\\""}}), "\"");
}

std::string ShellWord(std::string_view text) {
  const auto is_plain = [](char c) {
    return absl::ascii_isalnum(c) || std::string_view("_-./,:+@").find(c) != std::string::npos;
  };
  if (!text.empty() && std::ranges::all_of(text, is_plain)) return std::string(text);
  const absl::string_view bytes(text.data(), text.size());
  if (Printable(text) == text) return absl::StrCat("'", absl::StrReplaceAll(bytes, {{"'", "'\\''"}}), "'");
  return absl::StrCat("$'", absl::CEscape(bytes), "'");
}

std::string Demangle(const std::string& symbol) {
  if (!symbol.starts_with("_Z")) return symbol;
  const std::unique_ptr<char, void (*)(void*)> name(abi::__cxa_demangle(symbol.c_str(), nullptr, nullptr, nullptr),
                                                    std::free);
  return name ? name.get() : symbol;
}

std::string FormatDuration(int64_t ns) {
  const double size = std::abs(static_cast<double>(ns));
  if (size < 1e3) return absl::StrCat(ns, " ns");
  if (size < 1e6) return ThreeDigits(ns / 1e3, "us");
  if (size < 1e9) return ThreeDigits(ns / 1e6, "ms");
  return ThreeDigits(ns / 1e9, "s");
}

std::string FormatBytes(double bytes) {
  if (bytes < 1024) return absl::StrFormat("%.0f B", std::floor(bytes));
  constexpr std::string_view kUnits[] = {"KiB", "MiB", "GiB", "TiB"};
  double value = bytes / 1024;
  size_t unit = 0;
  for (; value >= 1024 && unit + 1 < std::size(kUnits); ++unit) value /= 1024;
  return ThreeDigits(value, kUnits[unit]);
}

std::string FormatShare(double share) {
  return absl::StrFormat("%.*f%%", share != 0 && std::abs(share) < 0.0995 ? 1 : 0, share * 100);
}

std::string Plural(uint64_t count, std::string_view noun) {
  return absl::StrFormat("%d %s%s", count, noun, count == 1 ? "" : "s");
}

std::string ListSome(const std::vector<std::string>& names, size_t most) {
  std::string text;
  for (size_t i = 0; i < std::min(most, names.size()); ++i) absl::StrAppend(&text, i == 0 ? "" : ", ", names[i]);
  return names.size() > most ? absl::StrCat(text, ", ... (", names.size(), " in all)") : text;
}

absl::StatusOr<std::vector<int>> ParseNumberList(std::string_view text, int limit) {
  std::vector<std::pair<int, int>> ranges;
  const std::vector<std::string> items = absl::StrSplit(std::string(text), absl::ByAnyChar(", "), absl::SkipEmpty());
  for (const std::string& item : items) {
    const std::vector<std::string> ends = absl::StrSplit(item, '-');
    int first = 0;
    int last = 0;
    if (ends.size() > 2 || !absl::SimpleAtoi(ends.front(), &first) || !absl::SimpleAtoi(ends.back(), &last) ||
        last < first) {
      return absl::InvalidArgumentError(
          absl::StrCat("'", Printable(item), "' is neither a number nor a range such as 0-7"));
    }
    if (last >= limit) return absl::InvalidArgumentError(absl::StrCat(last, " is past the limit of ", limit - 1));
    ranges.emplace_back(first, last);
  }
  if (ranges.empty()) return absl::InvalidArgumentError("the list is empty; write it like 0-3,8");
  std::sort(ranges.begin(), ranges.end());
  std::vector<int> numbers;
  for (const auto& [first, last] : ranges) {
    for (int n = numbers.empty() ? first : std::max(first, numbers.back() + 1); n <= last; ++n) numbers.push_back(n);
  }
  return numbers;
}

std::string FormatNumberList(std::vector<int> numbers) {
  std::sort(numbers.begin(), numbers.end());
  std::string text;
  for (size_t first = 0, last = 0; first < numbers.size(); first = ++last) {
    while (last + 1 < numbers.size() && numbers[last + 1] - numbers[last] <= 1) ++last;
    absl::StrAppend(&text, first == 0 ? "" : ",", numbers[first]);
    if (numbers[last] != numbers[first]) absl::StrAppend(&text, "-", numbers[last]);
  }
  return text;
}

}  // namespace ndtrace
