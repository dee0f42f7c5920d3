#pragma once

// Decodes a serialized column message straight into rows. Going through Protobuf's parser and DecodeRows gives the same
// rows, but takes half of a large job's report.

#include <algorithm>
#include <array>
#include <cstdint>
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
  static constexpr size_t kBatch = 128;

  void Reset(std::string_view bytes);
  // Decodes the next `count` entries, which are at most kBatch, as the running sums if `delta`.
  void DecodeBatch(size_t count, bool delta);
  uint64_t operator[](size_t in_batch) const { return batch_[in_batch]; }

  // Whether the column is empty, or held just the entries that were read.
  bool used_up() const { return at_ == end_ && !overrun_; }

 private:
  static constexpr size_t kLanes = 8;

  uint64_t DecodeOne();
  bool DecodeOneByteOnes(size_t count);
  size_t DecodeByWindows(size_t most);

  const char* at_ = nullptr;
  const char* end_ = nullptr;
  uint64_t sum_ = 0;
  bool empty_ = true;
  bool overrun_ = false;
  uint64_t batch_[kBatch];
};

// Appends the rows of `message`, or none if it is damaged. Row::Visit must list the fields in the order of their
// numbers.
// Each passes through `accept(row)` while it is in the cache, which may change it or call it damaged.
// If field numbers are given as `kOnly`, the other fields keep their defaults.
template <int... kOnly, typename Row>
[[gnu::flatten]] absl::Status DecodePackedRows(std::string_view message, std::vector<Row>& rows, auto accept) {
  constexpr size_t kMostColumns = 23;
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
  for_each_column([&](size_t place, auto /*field*/, bool /*delta*/) { columns[place].Reset(fields[place]); });
  // Copying these at once is quicker than clearing each row.
  static const std::array<Row, PackedColumn::kBatch> blanks{};
  const size_t before = rows.size();
  const size_t count = CountVarints(fields[0]);
  if (before + count > rows.capacity()) rows.reserve(std::max(before + count, 2 * before));
  for (size_t done = 0; done < count; done += PackedColumn::kBatch) {
    const size_t batch = std::min(count - done, PackedColumn::kBatch);
    for_each_column([&](size_t place, auto /*field*/, bool delta) { columns[place].DecodeBatch(batch, delta); });
    const size_t first = rows.size();
    rows.insert(rows.end(), blanks.begin(), blanks.begin() + batch);
    for (size_t i = 0; i < batch; ++i) {
      Row& row = rows[first + i];
      for_each_column([&](size_t place, auto field, bool /*delta*/) {
        row.*field = static_cast<std::remove_reference_t<decltype(row.*field)>>(columns[place][i]);
      });
      if (accept(row)) continue;
      rows.resize(before);
      return absl::DataLossError("a record is out of range");
    }
  }
  if (std::ranges::all_of(columns, &PackedColumn::used_up)) return absl::OkStatus();
  rows.resize(before);
  return absl::DataLossError("a block's columns differ in length");
}

}  // namespace ndtrace
