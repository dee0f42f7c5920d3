#include "tests/fuzz/wire.h"

#include <cstring>

namespace ndtrace::fuzz {
namespace {

constexpr uint64_t kHighestField = 127;

bool TakeVarint(std::string_view& bytes, uint64_t& value) {
  value = 0;
  for (int shift = 0; shift < 64 && !bytes.empty(); shift += 7) {
    const uint64_t byte = static_cast<uint8_t>(bytes[0]);
    bytes.remove_prefix(1);
    value |= (byte & 0x7f) << shift;
    if (byte < 0x80) return true;
  }
  return false;
}

void PutVarint(uint64_t value, std::string& bytes) {
  for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
  bytes += static_cast<char>(value);
}

}  // namespace

std::optional<Fields> ParseFields(std::string_view bytes) {
  Fields fields;
  for (uint64_t tag = 0; !bytes.empty();) {
    if (!TakeVarint(bytes, tag) || tag / 8 == 0 || tag / 8 > kHighestField || tag % 8 > Field::kBytes) return {};
    Field& field = fields.emplace_back(Field{static_cast<uint32_t>(tag / 8), static_cast<Field::Type>(tag % 8)});
    uint64_t size = sizeof field.value;
    if (field.type != Field::kFixed64 && !TakeVarint(bytes, field.type == Field::kBytes ? size : field.value))
      return {};
    if (field.type == Field::kVarint) continue;
    if (size > bytes.size()) return {};
    if (field.type == Field::kFixed64) std::memcpy(&field.value, bytes.data(), size);
    if (field.type == Field::kBytes) field.bytes = bytes.substr(0, size);
    bytes.remove_prefix(size);
  }
  return fields;
}

std::string JoinFields(const Fields& fields) {
  std::string bytes;
  for (const Field& field : fields) {
    PutVarint(8 * field.number + field.type, bytes);
    if (field.type == Field::kFixed64) {
      bytes.append(reinterpret_cast<const char*>(&field.value), sizeof field.value);
    } else {
      PutVarint(field.type == Field::kBytes ? field.bytes.size() : field.value, bytes);
      bytes += field.bytes;
    }
  }
  return bytes;
}

std::optional<std::vector<uint64_t>> ParseColumn(std::string_view bytes) {
  std::vector<uint64_t> values;
  while (!bytes.empty()) {
    if (!TakeVarint(bytes, values.emplace_back())) return {};
  }
  return values;
}

std::string JoinColumn(const std::vector<uint64_t>& values) {
  std::string bytes;
  for (const uint64_t value : values) PutVarint(value, bytes);
  return bytes;
}

}  // namespace ndtrace::fuzz
