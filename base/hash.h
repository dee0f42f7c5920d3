#pragma once

#include <cstdint>

namespace ndtrace {

// Adds a value to a hash that, unlike absl::Hash, is the same in every process.
constexpr uint64_t MixBits(uint64_t state, uint64_t value) {
  state = (state ^ value) * 0x9e3779b97f4a7c15;
  state = (state ^ (state >> 32)) * 0xd6e8feb86659fd93;
  return state ^ (state >> 32);
}

}  // namespace ndtrace
