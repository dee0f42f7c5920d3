#include "daemon/import/json/json_repair.h"

#include <algorithm>

#include "absl/strings/ascii.h"

namespace ndtrace {
namespace {

constexpr size_t kLongestKey = 100;
constexpr size_t kLookAheadBytes = 256;

std::string_view AfterSpace(std::string_view text) {
  return text.substr(std::min(text.find_first_not_of(" \t\r\n"), text.size()));
}

// Whether `rest` is what can follow a value inside the innermost of `brackets`.
bool CanFollowValue(std::string_view rest, std::string_view brackets) {
  rest = AfterSpace(rest);
  if (rest.empty()) return true;
  const bool in_object = brackets.empty() || brackets.back() == '{';
  if (rest[0] != ',') {
    if (brackets.empty()) return rest[0] == ']';
    return rest[0] == (in_object ? '}' : ']') &&
           CanFollowValue(rest.substr(1), brackets.substr(0, brackets.size() - 1));
  }
  rest = AfterSpace(rest.substr(1));
  if (rest.empty() || brackets.empty()) return rest.empty() || rest[0] == '{' || rest[0] == ']';
  if (!in_object) return rest[0] == '"' || rest[0] == '[' || rest[0] == '{' || absl::ascii_isdigit(rest[0]);
  const size_t key_end = rest.substr(0, kLongestKey).find_first_of("\"\\", 1);
  return rest[0] == '"' && key_end != rest.npos && rest[key_end] == '"' &&
         AfterSpace(rest.substr(key_end + 1)).starts_with(':');
}

void AppendEscaped(std::string_view content, std::string& json) {
  for (size_t i = 0; i < content.size(); ++i) {
    const bool is_escape = content[i] == '\\' && i + 1 < content.size() &&
                           std::string_view("\"\\/bfnrtu").find(content[i + 1]) != std::string_view::npos;
    if (content[i] == '"' || content[i] == '\\') json += '\\';
    json += content[is_escape ? ++i : i];
  }
}

}  // namespace

std::optional<RepairedJson> RepairObject(std::string_view text, bool is_all) {
  RepairedJson repaired;
  std::string brackets;
  bool expects_key = false;
  for (size_t at = 0; at < text.size(); ++at) {
    const char c = text[at];
    repaired.json += c;
    if (c == '{' || c == '[') brackets += c;
    if (c == '{' || c == ',' || c == ':') expects_key = c != ':' && brackets.back() == '{';
    if (c == '}' || c == ']') {
      brackets.pop_back();
      expects_key = false;
      repaired.length = at + 1;
      if (brackets.empty()) return repaired;
    }
    if (c != '"') continue;
    size_t end = at;
    for (bool closes = false; !closes;) {
      end = text.find('"', end + 1);
      if (end == text.npos || (!is_all && text.size() - end < kLookAheadBytes)) return std::nullopt;
      const std::string_view rest = text.substr(end + 1, kLookAheadBytes);
      closes = expects_key || CanFollowValue(rest, brackets);
    }
    AppendEscaped(text.substr(at + 1, end - at - 1), repaired.json);
    repaired.json += '"';
    at = end;
  }
  return std::nullopt;
}

}  // namespace ndtrace
