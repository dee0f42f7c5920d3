#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <type_traits>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"

// Turns rows into the column messages that records.proto describes, and back.
//
// A row type takes part by naming its message as `Columns`, and by listing its fields in a static `Visit(columns,
// visit)` with NDT_COLUMN and NDT_DELTA_COLUMN.

// NOLINTBEGIN(bugprone-macro-parentheses)
#define NDT_ANY_COLUMN(field, delta)                                         \
  if constexpr (std::is_const_v<std::remove_reference_t<decltype(columns)>>) \
    visit(#field, &Self::field, columns.field(), delta);                     \
  else                                                                       \
    visit(#field, &Self::field, *columns.mutable_##field(), delta)
// NOLINTEND(bugprone-macro-parentheses)
#define NDT_COLUMN(field) NDT_ANY_COLUMN(field, false)
#define NDT_DELTA_COLUMN(field) NDT_ANY_COLUMN(field, true)

namespace ndtrace {

// Replaces the columns of `columns` with `rows`.
template <typename Row>
void EncodeRows(std::span<const Row> rows, typename Row::Columns& columns) {
  bool first = true;
  Row::Visit(columns, [&](const char* /*name*/, auto field, auto& column, bool delta) {
    column.Clear();
    const bool needed = std::exchange(first, false) ||
                        std::any_of(rows.begin(), rows.end(), [&](const Row& row) { return row.*field != 0; });
    if (!needed) return;
    column.Reserve(rows.size());
    uint64_t previous = 0;
    for (const Row& row : rows) {
      const auto value = static_cast<uint64_t>(row.*field);
      column.AddAlreadyReserved(static_cast<int64_t>(value - previous));
      if (delta) previous = value;
    }
  });
}

template <typename Row>
void EncodeRows(const std::vector<Row>& rows, typename Row::Columns& columns) {
  EncodeRows(std::span<const Row>(rows), columns);
}

// The number of rows, or an error if the columns disagree.
template <typename Row>
absl::Status CountRows(const typename Row::Columns& columns, size_t& count) {
  absl::Status status;
  bool first = true;
  Row::Visit(columns, [&](const char* name, auto /*field*/, const auto& column, bool /*delta*/) {
    if (std::exchange(first, false)) count = column.size();
    if (!column.empty() && column.size() != count) {
      status =
          absl::DataLossError(absl::StrCat("column ", name, " has ", column.size(), " entries for ", count, " rows"));
    }
  });
  return status;
}

// Appends the rows of `columns` to `rows`. A value too large for its field is cut, so readers must check what they use
// as an index.
template <typename Row>
absl::Status DecodeRows(const typename Row::Columns& columns, std::vector<Row>& rows) {
  size_t count = 0;
  if (absl::Status status = CountRows<Row>(columns, count); !status.ok()) return status;
  const size_t offset = rows.size();
  rows.resize(offset + count);
  Row::Visit(columns, [&](const char* /*name*/, auto field, const auto& column, bool delta) {
    using Field = std::remove_reference_t<decltype(rows[0].*field)>;
    Row* row = rows.data() + offset;
    if (column.empty()) {
      if (Row{}.*field != 0) std::for_each(row, row + count, [&](Row& each) { each.*field = Field{}; });
      return;
    }
    uint64_t previous = 0;
    for (const int64_t entry : column) {
      const uint64_t value = previous + static_cast<uint64_t>(entry);
      (row++)->*field = static_cast<Field>(value);
      if (delta) previous = value;
    }
  });
  return absl::OkStatus();
}

}  // namespace ndtrace
