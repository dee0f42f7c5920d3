#pragma once

// Decodes a serialized column message straight into rows. Going through Protobuf's parser and DecodeRows gives the same
// rows, but takes half of a large job's report.

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <string_view>
#include <type_traits>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"

namespace ndtrace {

// Gives each length-delimited field of a serialized message, with its number. Others are passed over.
absl::Status ForEachField(std::string_view message, absl::FunctionRef<absl::Status(int, std::string_view)> visit);

// Reads a packed column of sint64. An empty one gives zeros.
class PackedColumn {
 public:
  PackedColumn() = default;
  explicit PackedColumn(std::string_view bytes) : at_(bytes.data()), end_(at_ + bytes.size()), empty_(bytes.empty()) {}

  uint64_t Next() {
    if (at_ == end_) {
      overrun_ = true;
      return 0;
    }
    uint64_t bits = static_cast<uint8_t>(*at_);
    if (bits < 0x80) {
      ++at_;
    } else {
      bits = Long();
    }
    return (bits >> 1) ^ -(bits & 1);
  }

  uint64_t NextSum() { return sum_ += Next(); }

  // Whether the column is empty, or held just the entries that were read.
  bool used_up() const { return empty_ || (at_ == end_ && !overrun_); }

 private:
  // Lengths vary at random, so up to eight bytes are taken without a branch on each.
  uint64_t Long() {
    static_assert(std::endian::native == std::endian::little);
    uint64_t word = ~uint64_t{0};
    if (end_ - at_ >= 8) std::memcpy(&word, at_, 8);
    if (const uint64_t stops = ~word & 0x8080808080808080; stops != 0) {
      at_ += std::countr_zero(stops) / 8 + 1;
      word &= stops ^ (stops - 1);
      word = (word & 0x007f007f007f007f) | (word & 0x7f007f007f007f00) >> 1;
      word = (word & 0x00003fff00003fff) | (word & 0x3fff00003fff0000) >> 2;
      return (word & 0x0fffffff) | (word >> 32) << 28;
    }
    word = 0;
    for (int shift = 0; shift < 64 && at_ != end_; shift += 7) {
      const auto byte = static_cast<uint8_t>(*at_++);
      word |= uint64_t{byte & 0x7fU} << shift;
      if (byte < 0x80) return word;
    }
    overrun_ = true;
    return 0;
  }

  const char* at_ = nullptr;
  const char* end_ = nullptr;
  uint64_t sum_ = 0;
  bool empty_ = true;
  bool overrun_ = false;
};

// Appends the rows of `message`, or none if it is damaged. Row::Visit must list the fields in the order of their
// numbers.
// Each passes through `accept(row)` while it is in the cache, which may change it or call it damaged.
// If field numbers are given as `kOnly`, the other fields keep their defaults.
template <int... kOnly, typename Row>
[[gnu::flatten]] absl::Status DecodePackedRows(std::string_view message, std::vector<Row>& rows, auto accept) {
  constexpr size_t kMostColumns = 20;
  std::array<std::string_view, kMostColumns> fields;
  absl::Status status = ForEachField(message, [&](int number, std::string_view bytes) {
    if (number <= kMostColumns) fields[number - 1] = bytes;
    return absl::OkStatus();
  });
  if (!status.ok()) return status;

  const auto for_each_column = [&layout = Row::Columns::default_instance()](auto visit) {
    size_t place = 0;
    Row::Visit(layout, [&](const char* /*name*/, auto field, const auto& /*column*/, bool delta) {
      if (sizeof...(kOnly) == 0 || ((place + 1 == kOnly) || ...)) visit(place, field, delta);
      ++place;
    });
  };
  std::array<PackedColumn, kMostColumns> columns;
  for_each_column([&](size_t place, auto /*field*/, bool /*delta*/) { columns[place] = PackedColumn(fields[place]); });
  const size_t before = rows.size();
  const size_t count = std::ranges::count_if(fields[0], [](char byte) { return static_cast<uint8_t>(byte) < 0x80; });
  if (before + count > rows.capacity()) rows.reserve(std::max(before + count, 2 * before));
  for (size_t i = 0; i < count; ++i) {
    Row row;
    for_each_column([&](size_t place, auto field, bool delta) {
      using Field = std::remove_reference_t<decltype(row.*field)>;
      row.*field = static_cast<Field>(delta ? columns[place].NextSum() : columns[place].Next());
    });
    if (!accept(row)) {
      rows.resize(before);
      return absl::DataLossError("a record is out of range");
    }
    rows.push_back(row);
  }
  if (std::ranges::all_of(columns, &PackedColumn::used_up)) return absl::OkStatus();
  rows.resize(before);
  return absl::DataLossError("a block's columns differ in length");
}

}  // namespace ndtrace
