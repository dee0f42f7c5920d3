#pragma once

// The tables and their columns. docs/tables.md describes each. Columns are added, never renamed.

#include <cstdint>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "daemon/output/tables/row.h"

namespace ndtrace {

// std::monostate is NULL. Text is valid UTF-8.
using Cell = std::variant<std::monostate, bool, int64_t, double, std::string_view, std::string>;

struct TableColumn {
  enum Type : uint8_t { kBoolean, kInteger, kReal, kText };

  const char* name;
  Type type;
  Cell (*get)(const TableRow&);
};

struct Table {
  const char* name;
  absl::Status (*read)(TableSource&, size_t index, TakeRow);
  std::vector<TableColumn> columns;
};

// `ranks` comes last, so that an export which has a rank's row there has its other rows too.
const std::vector<Table>& Tables();

inline bool IsKernels(const Table& table) { return table.read == ReadKernelRows; }

}  // namespace ndtrace
