#pragma once

#include <cstdint>
#include <string_view>

namespace ndtrace::stacks {

// The line of the instruction at that byte offset, by a code object's co_linetable, or 0 if it has none. The table may
// be any bytes.
uint32_t LineAt(int python_minor, std::string_view table, int first_line, int64_t offset);

}  // namespace ndtrace::stacks
