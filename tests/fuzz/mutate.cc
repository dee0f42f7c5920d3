#include "tests/fuzz/mutate.h"

#include <algorithm>
#include <array>

#include "base/limits.h"
#include "proto/records.h"
#include "tests/fuzz/wire.h"

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t max_size);

namespace ndtrace::fuzz {
namespace {

bool OneIn(int count, Random& random) { return random() % count == 0; }

auto& AnyOf(auto& items, Random& random) { return items[random() % items.size()]; }

// Near `old`, small, or at an edge of its type or of a limit.
uint64_t OtherNumber(uint64_t old, Random& random) {
  static constexpr std::array<uint64_t, 7> kEdges = {kMaxTime,  kMaxTime / 2,      kMaxDuration,     kMaxRanks,
                                                     INT64_MAX, uint64_t{1} << 31, uint64_t{1} << 32};
  const uint64_t sign = OneIn(4, random) ? -1 : 1;
  switch (random() % 6) {
    case 0:
      return old + random() % 9 - 4;
    case 1:
      return OneIn(2, random) ? old * (2 + random() % 30) : old / (2 + random() % 30);
    case 2:
      return sign * (random() >> random() % 64);
    case 3:
      return sign * (AnyOf(kEdges, random) + random() % 3 - 1);
    default:
      return sign * (random() % 8);
  }
}

uint64_t OtherZigzag(uint64_t old, Random& random) {
  const uint64_t value = OtherNumber((old >> 1) ^ -(old & 1), random);
  return (value << 1) ^ -(value >> 63);
}

// Removes, repeats or swaps items. Lists of one length that are given the same `draw` stay in step.
template <typename Item>
void Rearrange(std::vector<Item>& items, uint64_t draw) {
  const auto first = items.begin() + (draw >> 8) % items.size();
  const auto other = items.begin() + (draw >> 32) % items.size();
  if (draw % 8 == 0) {
    items.erase(std::min(first, other), std::max(first, other));
  } else if (draw % 8 < 3) {
    items.erase(first);
  } else if (draw % 8 < 6) {
    items.insert(other, Item(*first));
  } else {
    std::iter_swap(first, other);
  }
}

void MutateColumn(Field& field, Fields& siblings, std::vector<uint64_t> column, Random& random) {
  if (OneIn(4, random)) {
    const uint64_t draw = random();
    for (Field& sibling : siblings) {
      std::optional<std::vector<uint64_t>> values = ParseColumn(sibling.bytes);
      if (!values || values->size() != column.size()) continue;
      Rearrange(*values, draw);
      sibling.bytes = JoinColumn(*values);
    }
    return;
  }
  uint64_t& value = AnyOf(column, random);
  const uint64_t changed = value = OtherZigzag(value, random);
  if (OneIn(8, random)) std::ranges::fill(column, changed);
  field.bytes = JoinColumn(column);
  // Columns of zeros are left out of a message.
  if (OneIn(8, random)) siblings.push_back(Field::Bytes(1 + random() % 17, field.bytes));
}

}  // namespace

void MutateMessage(std::string& message, Random& random) {
  Fields fields = ParseFields(message).value_or(Fields());
  if (fields.empty() || OneIn(16, random)) {
    const uint32_t number = 1 + random() % (OneIn(4, random) ? 64 : 20);
    fields.insert(fields.begin() + random() % (fields.size() + 1),
                  OneIn(3, random) ? Field::Bytes(number, "") : Field::Number(number, OtherNumber(0, random)));
  } else if (OneIn(12, random)) {
    Rearrange(fields, random());
  } else {
    // The larger of two, since that is where the records are.
    Field &one = AnyOf(fields, random), &other = AnyOf(fields, random);
    Field& field = other.bytes.size() > one.bytes.size() && OneIn(2, random) ? other : one;
    const std::optional<std::vector<uint64_t>> column = ParseColumn(field.bytes);
    const bool is_text = std::ranges::all_of(field.bytes, [](char c) { return c >= ' ' && c <= '~'; });
    if (field.type != Field::kBytes) {
      field.value = OneIn(4, random) ? OtherZigzag(field.value, random) : OtherNumber(field.value, random);
    } else if (ParseFields(field.bytes) && !OneIn(32, random)) {
      MutateMessage(field.bytes, random);
    } else if (column && !is_text) {
      MutateColumn(field, fields, *column, random);
    } else {
      MutateBytes(field.bytes);
    }
  }
  message = JoinFields(fields);
}

void MutateBytes(std::string& bytes) {
  const size_t size = bytes.size();
  bytes.resize(size + 32);
  bytes.resize(LLVMFuzzerMutate(reinterpret_cast<uint8_t*>(bytes.data()), size, bytes.size()));
}

void MutateJson(std::string& text, Random& random) {
  if (text.empty() || OneIn(6, random)) return MutateBytes(text);
  // What lies between the two marks on either side of a random place.
  const auto between = [&](const char* marks) {
    const size_t at = random() % text.size();
    const size_t begin = text.find_last_of(marks, at) + 1;
    return std::pair(begin, std::min(text.find_first_of(marks, begin), text.size()) - begin);
  };
  if (OneIn(2, random)) {
    const size_t begin = std::min(text.find_first_of("0123456789", random() % text.size()), text.size());
    const size_t end = std::min(text.find_first_not_of("0123456789", begin), text.size());
    auto value = static_cast<int64_t>(OtherNumber(std::strtoull(text.c_str() + begin, nullptr, 10), random));
    if (OneIn(3, random)) value /= 1000;  // Times are in microseconds.
    text.replace(begin, end - begin, std::to_string(value));
    return;
  }
  const char* marks = OneIn(2, random) ? "\n" : OneIn(2, random) ? "\"" : ",{}";
  const auto [begin, size] = between(marks);
  const auto [from, length] = between(marks);
  if (*marks == '"') {
    text.replace(begin, size, text.substr(from, length));
  } else if (OneIn(2, random)) {
    text.erase(begin, size + 1);
  } else {
    text.insert(begin, text.substr(from, length) + *marks);
  }
}

}  // namespace ndtrace::fuzz
