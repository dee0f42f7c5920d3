#pragma once

// Numbers, text, lists and dictionaries, read from a pickle or from JSON. Nothing in a pickle is ever looked up, built
// or called: one that asks for that is refused.

#include <cstdint>
#include <deque>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace ndtrace {

class PlainData {
 public:
  // A pickle may hold one value in many places, even inside itself, so a reader must bound its own walk.
  struct Value {
    enum Kind : uint8_t { kOther, kInteger, kText, kList, kDictionary };

    // A value of kind kOther if this is no dictionary, or has no such key.
    const Value& operator[](std::string_view key) const;
    std::optional<int64_t> Integer() const { return kind == kInteger ? std::optional(integer) : std::nullopt; }
    std::span<const Value* const> List() const { return kind == kList ? items : std::span<const Value* const>(); }

    Kind kind = kOther;
    int64_t integer = 0;  // A truth value is 0 or 1.
    std::string_view text;
    std::vector<const Value*> items;  // Of a dictionary, keys and values in turn.
  };

  // Errors are those of importer.h.
  absl::Status ParsePickle(std::string bytes);
  absl::Status ParseJson(const std::string& text);

  const Value& root() const { return *root_; }

 private:
  friend class Unpickler;
  friend class JsonCopier;

  // Null once there are too many.
  Value* Add(Value value);

  std::deque<std::string> texts_;
  std::deque<Value> values_;
  const Value* root_ = nullptr;
};

}  // namespace ndtrace
