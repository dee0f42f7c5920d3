#include "agent/stacks/line_table.h"

#include <limits>

namespace ndtrace::stacks {
namespace {

uint32_t Checked(int64_t line) { return line > 0 && line <= std::numeric_limits<int32_t>::max() ? line : 0; }

// Pairs of bytes: how many bytes of code the entry covers, and the signed change of the line.
uint32_t LineInPairs(std::string_view table, int64_t line, int64_t offset) {
  constexpr int8_t kNoLine = -128;
  for (size_t i = 0; i + 1 < table.size(); i += 2) {
    const auto change = static_cast<int8_t>(table[i + 1]);
    if (change != kNoLine) line += change;
    offset -= static_cast<uint8_t>(table[i]);
    if (offset < 0) return change != kNoLine ? Checked(line) : 0;
  }
  return 0;
}

// Six bits a byte, the lowest first, and bit 6 says that more follow. The number's own lowest bit is its sign.
int64_t SignedVarint(std::string_view bytes) {
  uint64_t value = 0;
  for (size_t i = 0; i < bytes.size() && i < 6; ++i) {
    value |= static_cast<uint64_t>(bytes[i] & 63) << 6 * i;
    if ((bytes[i] & 64) == 0) break;
  }
  return value & 1 ? -static_cast<int64_t>(value >> 1) : static_cast<int64_t>(value >> 1);
}

// Only an entry's first byte has its top bit set. Below that are four bits for its form, and three for how many
// two-byte code units it covers, less one.
uint32_t LineInLocations(std::string_view table, int64_t line, int64_t offset) {
  constexpr int kFirstOneLineForm = 10, kNoColumnsForm = 13, kLongForm = 14, kNoLocation = 15;
  for (size_t i = 0; i < table.size(); ++i) {
    const auto head = static_cast<uint8_t>(table[i]);
    if (head < 128) continue;
    const int form = head >> 3 & 15;
    if (form >= kFirstOneLineForm && form < kNoColumnsForm) line += form - kFirstOneLineForm;
    if (form == kNoColumnsForm || form == kLongForm) line += SignedVarint(table.substr(i + 1));
    offset -= 2 * ((head & 7) + 1);
    if (offset < 0) return form != kNoLocation ? Checked(line) : 0;
  }
  return 0;
}

}  // namespace

uint32_t LineAt(int python_minor, std::string_view table, int first_line, int64_t offset) {
  if (offset < 0) return Checked(first_line);  // The frame has not begun to run.
  return python_minor == 10 ? LineInPairs(table, first_line, offset) : LineInLocations(table, first_line, offset);
}

}  // namespace ndtrace::stacks
