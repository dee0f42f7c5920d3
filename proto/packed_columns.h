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

size_t CountVarints(std::string_view bytes);

// Reads a packed column of sint64. An empty one gives zeros.
class PackedColumn {
 public:
  PackedColumn() = default;
  explicit PackedColumn(std::string_view bytes) : at_(bytes.data()), end_(at_ + bytes.size()), empty_(bytes.empty()) {}

  uint64_t Next() {
    if (at_ == end_) [[unlikely]] {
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
  // Lengths vary at random, so up to four bytes are taken without a branch on each.
  uint64_t Long() {
    static_assert(std::endian::native == std::endian::little);
    uint32_t four = ~0U;
    if (end_ - at_ >= 4) std::memcpy(&four, at_, 4);
    if (const uint32_t stops = ~four & 0x80808080; stops != 0) {
      at_ += std::countr_zero(stops) / 8 + 1;
      four &= stops ^ (stops - 1);
      four = (four & 0x007f007f) | (four & 0x7f007f00) >> 1;
      return (four & 0x3fff) | (four >> 16) << 14;
    }
    uint64_t word = 0;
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
  constexpr size_t kMostColumns = 22;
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
  const size_t count = CountVarints(fields[0]);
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
