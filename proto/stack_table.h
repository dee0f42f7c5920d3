#pragma once

// The messages of stacks.proto, to build and to read.

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "proto/records.h"
#include "proto/stacks.pb.h"

namespace ndtrace {

struct StackFrame {
  std::string function;
  std::string file;
  uint32_t line = 0;  // 0 if unknown.

  auto operator<=>(const StackFrame&) const = default;

  // Whether it lies outside Python's own library and the installed packages.
  bool is_users() const;
  // Whether it lies in one of the well-known libraries that load training data.
  bool loads_data() const;
  // "train_step (train.py:42)". It may hold any bytes.
  std::string Describe() const;
};

// The innermost frame of the user's own code, else of an installed package, else of all. The stack must not be empty.
const StackFrame& MostTellingFrame(std::span<const StackFrame> innermost_first);

// Stacks as a tree of frames, in which equal stacks have equal numbers. 0 is the empty stack.
class StackTable {
 public:
  static constexpr size_t kMaxFrames = size_t{1} << 20;
  static constexpr size_t kMaxBytes = size_t{64} << 20;
  static constexpr size_t kMaxDepth = 512;

  // Each gives 0 if the stack would pass one of those limits.
  uint32_t Add(uint32_t caller, std::string_view function, std::string_view file, uint32_t line);
  uint32_t Add(std::span<const StackFrame> innermost_first);
  // Takes in all of another table. Gives the new number of each of its stacks, or fails if it is malformed.
  absl::StatusOr<std::vector<uint32_t>> Merge(const pb::StackTable& other);

  // Innermost first.
  std::vector<StackFrame> Frames(uint32_t stack) const;
  // These two are of a stack's innermost frame. A caller's number is the smaller.
  StackFrame Frame(uint32_t stack) const;
  uint32_t CallerOf(uint32_t stack) const { return message_.caller(stack - 1); }

  // One more than the largest number.
  size_t size() const { return depths_.size(); }
  size_t bytes() const { return bytes_; }
  const pb::StackTable& message() const { return message_; }

 private:
  uint32_t Intern(std::string_view text);

  pb::StackTable message_;
  std::vector<uint16_t> depths_ = {0};
  size_t bytes_ = 0;
  absl::flat_hash_map<std::string, uint32_t> strings_;
  absl::flat_hash_map<std::tuple<uint32_t, uint32_t, uint32_t, uint32_t>, uint32_t> stacks_;
};

// Samples and call sites, with the table that they refer to.
struct Stacks {
  // Fails, and takes no row, if the message is malformed.
  absl::Status Append(const pb::StackSamples& message);

  StackTable table;
  std::vector<StackSample> rows;
};

// The message gets only that part of the table which the rows refer to.
pb::StackSamples EncodeStacks(std::span<const StackSample> rows, const StackTable& table);

}  // namespace ndtrace
