#include "proto/stack_table.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/status.h"

namespace ndtrace {
namespace {

constexpr size_t kFrameBytes = 16;
constexpr size_t kMaxFrameTextBytes = 4096;

bool HasAny(std::string_view file, std::initializer_list<std::string_view> parts) {
  return std::ranges::any_of(parts, [&](std::string_view part) { return file.find(part) != std::string_view::npos; });
}

bool IsInPackage(const StackFrame& frame) { return HasAny(frame.file, {"/site-packages/", "/dist-packages/"}); }

}  // namespace

bool StackFrame::is_users() const {
  // Code that has no file is named like <frozen runpy> or <string>.
  return !file.empty() && !file.starts_with('<') && !IsInPackage(*this) &&
         !HasAny(file, {"/lib/python3.", "/lib64/python3."});
}

bool StackFrame::loads_data() const {
  return HasAny(file,
                {"/torch/utils/data/", "/torchdata/", "/datasets/", "/webdataset/", "/nvidia/dali/", "/streaming/",
                 "/data_loader.py", "/dataloader.py", "/megatron/energon/", "/ray/data/", "/grain/"});
}

std::string StackFrame::Describe() const {
  if (file.empty()) return function;
  return absl::StrCat(function, " (", file, line != 0 ? absl::StrCat(":", line) : "", ")");
}

const StackFrame& MostTellingFrame(std::span<const StackFrame> innermost_first) {
  auto frame = std::ranges::find_if(innermost_first, &StackFrame::is_users);
  if (frame == innermost_first.end()) frame = std::ranges::find_if(innermost_first, IsInPackage);
  return frame != innermost_first.end() ? *frame : innermost_first.front();
}

uint32_t StackTable::Intern(std::string_view text) {
  text = text.substr(0, kMaxFrameTextBytes);
  const auto [entry, is_new] = strings_.try_emplace(std::string(text), strings_.size());
  if (is_new) {
    message_.add_strings(entry->first);
    bytes_ += text.size();
  }
  return entry->second;
}

uint32_t StackTable::Add(uint32_t caller, std::string_view function, std::string_view file, uint32_t line) {
  if (size() > kMaxFrames || bytes_ > kMaxBytes || depths_[caller] == kMaxDepth) return 0;
  const uint32_t function_id = Intern(function), file_id = Intern(file);
  const auto [entry, is_new] = stacks_.try_emplace({caller, function_id, file_id, line}, size());
  if (is_new) {
    message_.add_caller(caller);
    message_.add_function(function_id);
    message_.add_file(file_id);
    message_.add_line(line);
    depths_.push_back(depths_[caller] + 1);
    bytes_ += kFrameBytes;
  }
  return entry->second;
}

uint32_t StackTable::Add(std::span<const StackFrame> innermost_first) {
  uint32_t stack = 0;
  for (size_t i = innermost_first.size(); i-- > 0;) {
    const StackFrame& frame = innermost_first[i];
    if ((stack = Add(stack, frame.function, frame.file, frame.line)) == 0) break;
  }
  return stack;
}

absl::StatusOr<std::vector<uint32_t>> StackTable::Merge(const pb::StackTable& other) {
  const auto malformed = [] { return absl::DataLossError("a table of stacks is malformed"); };
  const int count = other.caller_size();
  if (other.function_size() != count || other.file_size() != count || other.line_size() != count) return malformed();
  std::vector<uint32_t> numbers = {0};
  for (int i = 0; i < count; ++i) {
    if (other.caller(i) > i || std::max(other.function(i), other.file(i)) >= other.strings_size()) return malformed();
    const uint32_t caller = numbers[other.caller(i)];
    const bool lost_caller = caller == 0 && other.caller(i) != 0;
    numbers.push_back(
        lost_caller ? 0 : Add(caller, other.strings(other.function(i)), other.strings(other.file(i)), other.line(i)));
  }
  return numbers;
}

StackFrame StackTable::Frame(uint32_t stack) const {
  const uint32_t i = stack - 1;
  return {message_.strings(message_.function(i)), message_.strings(message_.file(i)), message_.line(i)};
}

std::vector<StackFrame> StackTable::Frames(uint32_t stack) const {
  std::vector<StackFrame> frames;
  for (; stack != 0; stack = CallerOf(stack)) frames.push_back(Frame(stack));
  return frames;
}

absl::Status Stacks::Append(const pb::StackSamples& message) {
  std::vector<StackSample> added;
  NDT_RETURN_IF_ERROR(DecodeRows(message, added));
  NDT_ASSIGN_OR_RETURN(const std::vector<uint32_t> numbers, table.Merge(message.table()));
  for (StackSample& row : added) {
    // Negative values are the largest of all here.
    if (row.stack >= numbers.size() || static_cast<uint64_t>(row.time_ns) > kMaxTime ||
        std::max<uint64_t>(row.duration_ns, row.gpu_waited_ns) > kMaxDuration) {
      return absl::DataLossError("a stack's row is out of range");
    }
    row.stack = numbers[row.stack];
  }
  std::ranges::copy_if(added, std::back_inserter(rows), [](const StackSample& row) { return row.stack != 0; });
  return absl::OkStatus();
}

pb::StackSamples EncodeStacks(std::span<const StackSample> rows, const StackTable& table) {
  StackTable used;
  absl::flat_hash_map<uint32_t, uint32_t> numbers;
  std::vector<StackSample> renumbered(rows.begin(), rows.end());
  for (StackSample& row : renumbered) {
    const auto [number, is_new] = numbers.try_emplace(row.stack);
    if (is_new) number->second = used.Add(table.Frames(row.stack));
    row.stack = number->second;
  }
  pb::StackSamples message;
  EncodeRows(renumbered, message);
  *message.mutable_table() = used.message();
  return message;
}

}  // namespace ndtrace
