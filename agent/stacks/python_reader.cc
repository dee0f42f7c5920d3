#include "agent/stacks/python_reader.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "absl/container/flat_hash_set.h"
#include "agent/stacks/line_table.h"
#include "base/limits.h"

namespace ndtrace::stacks {
namespace {

constexpr size_t kMaxInterpreters = 64;
constexpr int64_t kMaxCharacters = 1024;
// Generated code can have a longer table. Lines past this part of it are unknown.
constexpr int64_t kMaxLineTableBytes = 256 << 10;
constexpr size_t kMaxCodeBytes = size_t{8} << 20;

// A byte that was no UTF-8 in a file's name is kept by Python as a surrogate, and becomes that byte again.
void AppendUtf8(uint32_t character, std::string& text) {
  if (character < 0x80 || (character >= 0xdc80 && character <= 0xdcff))
    return text.push_back(static_cast<char>(character));
  const int following = character < 0x800 ? 1 : character < 0x10000 ? 2 : 3;
  text.push_back(static_cast<char>(0xff80 >> following | character >> 6 * following));
  for (int i = following; i-- > 0;) text.push_back(static_cast<char>(0x80 | (character >> 6 * i & 63)));
}

}  // namespace

std::vector<PythonThread> PythonReader::Threads() {
  const PythonLayout& layout = python_.layout;
  std::vector<PythonThread> threads;
  absl::flat_hash_set<uintptr_t> seen;
  uintptr_t interpreter = ReadPointer(python_.runtime + layout.interpreters_head);
  for (size_t i = 0; interpreter != 0 && i < kMaxInterpreters; ++i) {
    const uintptr_t gil = layout.minor >= 12 ? interpreter : python_.runtime;
    const uintptr_t holder =
        memory_.Read<int>(gil + layout.gil_locked) == 1 ? ReadPointer(gil + layout.gil_last_holder) : 0;
    const bool collecting = memory_.Read<int>(interpreter + layout.gc_collecting) == 1;
    for (uintptr_t state = ReadPointer(interpreter + layout.threads_head);
         state != 0 && threads.size() < kMaxThreads && seen.insert(state).second;
         state = ReadPointer(state + layout.next_thread)) {
      threads.push_back({state, ReadPointer(state + layout.thread_id), state == holder, collecting});
    }
    interpreter = ReadPointer(interpreter + layout.next_interpreter);
  }
  return threads;
}

std::optional<uint32_t> PythonReader::StackOf(const PythonThread& thread, int tries) {
  std::array<RawFrame, kMaxDepth> frames;
  for (; tries > 0; --tries, memory_.Refresh()) {
    const std::optional<size_t> count = WalkFrames(python_.layout, thread.state, memory_, frames);
    if (const std::optional<uint32_t> stack = count ? Resolve({frames.data(), *count}) : std::nullopt) return stack;
  }
  return std::nullopt;
}

std::optional<uint32_t> PythonReader::Resolve(std::span<const RawFrame> innermost_first) {
  uint32_t stack = 0;
  for (size_t i = innermost_first.size(); i-- > 0;) {
    const RawFrame& frame = innermost_first[i];
    const std::pair key(stack, frame);
    if (const auto known = stacks_.find(key); known != stacks_.end()) {
      stack = known->second;
      continue;
    }
    if (frame.code == 0) {
      stack = table_.Add(stack, "(outer frames left out)", "", 0);
    } else if (const Code* code = CodeAt(frame.code)) {
      const uint32_t line = LineAt(python_.layout.minor, code->line_table, code->first_line, frame.offset);
      stack = table_.Add(stack, code->name, code->file, line);
    } else {
      return std::nullopt;
    }
    if (stack == 0) return std::nullopt;  // The table is full.
    if (stacks_.size() == StackTable::kMaxFrames) stacks_.clear();
    stacks_[key] = stack;
  }
  return stack;
}

const PythonReader::Code* PythonReader::CodeAt(uintptr_t address) {
  if (const auto known = codes_.find(address); known != codes_.end()) return &known->second;
  const PythonLayout& layout = python_.layout;
  // A freed object's count of references is zero, or a link in the allocator's list. Its type may still be there.
  if (ReadPointer(address + PythonLayout::kObjectType) != python_.code_type || ReadPointer(address) == 0)
    return nullptr;
  const std::optional<std::string> name = ReadText(ReadPointer(address + layout.name));
  const std::optional<std::string> file = ReadText(ReadPointer(address + layout.filename));
  const std::optional<std::string> lines = ReadBytes(ReadPointer(address + layout.linetable));
  const std::optional<int> first_line = memory_.Read<int>(address + layout.firstlineno);
  if (!name || !file || !lines || !first_line) return nullptr;
  if (code_bytes_ > kMaxCodeBytes) codes_.clear(), code_bytes_ = 0;
  code_bytes_ += sizeof(Code) + name->size() + file->size() + lines->size();
  return &(codes_[address] = {*name, *file, *lines, *first_line});
}

std::optional<std::string> PythonReader::ReadText(uintptr_t object) {
  const int64_t length = memory_.Read<int64_t>(object + PythonLayout::kUnicodeLength).value_or(-1);
  // Two bits for interning, three for the bytes of a character, and one each for `compact` and `ascii`.
  const uint8_t state = memory_.Read<uint8_t>(object + PythonLayout::kUnicodeState).value_or(0);
  const size_t width = state >> 2 & 7;
  if (length < 0 || (state & 32) == 0 || (width != 1 && width != 2 && width != 4)) return std::nullopt;
  std::string characters(std::min(length, kMaxCharacters) * width, '\0');
  const uintptr_t data = object + (state & 64 ? python_.layout.ascii_bytes : python_.layout.compact_bytes);
  if (!memory_.Read(data, characters.data(), characters.size())) return std::nullopt;
  std::string text;
  for (size_t i = 0; i < characters.size(); i += width) {
    uint32_t character = 0;
    std::memcpy(&character, &characters[i], width);
    if (character > 0x10ffff) return std::nullopt;
    AppendUtf8(character, text);
  }
  return text;
}

std::optional<std::string> PythonReader::ReadBytes(uintptr_t object) {
  const int64_t size = memory_.Read<int64_t>(object + PythonLayout::kObjectSize).value_or(-1);
  if (size < 0) return std::nullopt;
  std::string bytes(std::min(size, kMaxLineTableBytes), '\0');
  return memory_.Read(object + PythonLayout::kBytesData, bytes.data(), bytes.size()) ? std::optional(bytes)
                                                                                     : std::nullopt;
}

}  // namespace ndtrace::stacks
