#pragma once

// Protobuf's wire format without a schema, which the lite runtime could not supply.

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace ndtrace::fuzz {

struct Field {
  enum Type : uint8_t { kVarint = 0, kFixed64 = 1, kBytes = 2 };

  uint32_t number = 0;
  Type type = kVarint;
  uint64_t value = 0;
  std::string bytes;

  static Field Number(uint32_t number, uint64_t value) { return {number, kVarint, value}; }
  static Field Bytes(uint32_t number, std::string bytes) { return {number, kBytes, 0, std::move(bytes)}; }
};
using Fields = std::vector<Field>;

// Nothing unless all of `bytes` is fields of the kinds and numbers that proto/ uses.
std::optional<Fields> ParseFields(std::string_view bytes);
std::string JoinFields(const Fields& fields);

// A packed column.
std::optional<std::vector<uint64_t>> ParseColumn(std::string_view bytes);
std::string JoinColumn(const std::vector<uint64_t>& values);

}  // namespace ndtrace::fuzz
