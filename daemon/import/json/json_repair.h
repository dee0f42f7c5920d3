#pragma once

// Kineto copies names into its JSON without escaping their quotes and backslashes.

#include <optional>
#include <string>
#include <string_view>

namespace ndtrace {

struct RepairedJson {
  std::string json;
  size_t length = 0;  // Of what it replaces.
};

// Escapes them in the object that `text` begins with. A string is taken to end at the first quote after which JSON
// could go on. Nothing if the text ends first; with `is_all`, no more of it is to come.
std::optional<RepairedJson> RepairObject(std::string_view text, bool is_all);

}  // namespace ndtrace
