#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace ndtrace {

// The pattern whose back-to-back repetition covers the longest stretch of `tokens`, starting where that stretch does.
// Empty unless it repeats at least twice and its copies make up half of the tokens.
std::span<const uint32_t> FindRepeatingPattern(std::span<const uint32_t> tokens);

// Where whole copies of `pattern` begin, from the left and without overlap.
std::vector<size_t> FindCopies(std::span<const uint32_t> tokens, std::span<const uint32_t> pattern);

}  // namespace ndtrace
