#pragma once

// Small JSON values, read lazily and leniently: profilers copy names into their traces without checking them.

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace ndtrace {

// A string's content, or any other value as it was written. Empty if absent. Numbers are read from either.
struct JsonText {
  std::string_view text;

  std::optional<int64_t> Integer() const;
  // From decimal microseconds, rounded to the nearest nanosecond and never through a double.
  std::optional<int64_t> Nanoseconds() const;
  // Nothing unless it is a flat list of integers.
  std::optional<std::vector<int64_t>> Integers() const;
  // The elements of an array.
  std::vector<std::string> Elements() const;
};

// The members of one object. What it returns is valid until the next Parse.
class JsonObject {
 public:
  JsonObject();
  ~JsonObject();

  // If `json` is malformed, returns false and has no members. Control bytes and invalid UTF-8 in a string become \xNN,
  // and a string with an invalid escape is taken as it was written.
  bool Parse(std::string_view json);

  JsonText operator[](std::string_view key) const {
    for (const auto& [name, value] : members_) {
      if (name == key) return {value};
    }
    return {};
  }

 private:
  struct Parser;

  bool ReadMembers();

  std::unique_ptr<Parser> parser_;
  std::vector<std::pair<std::string_view, std::string_view>> members_;
};

}  // namespace ndtrace
