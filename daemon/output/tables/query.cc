#include "daemon/output/tables/query.h"

#include <algorithm>
#include <cstdio>
#include <iostream>
#include <iterator>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/status.h"
#include "base/text.h"
#include "daemon/output/tables/database.h"
#include "daemon/output/tables/parquet.h"
#include "daemon/output/tables/schema.h"
#include "daemon/output/tables/values.h"

namespace ndtrace {
namespace {

using ResultRow = std::vector<ResultValue>;

absl::Status WriteOut(const std::string& text) {
  if (std::fwrite(text.data(), 1, text.size(), stdout) == text.size()) return absl::OkStatus();
  return absl::ErrnoToStatus(errno, "cannot write the output");
}

absl::Status ForEachRow(QueryResult& result, absl::FunctionRef<absl::Status(ResultRow&)> take) {
  return result.ForEachChunk([&](duckdb_data_chunk chunk) {
    for (idx_t place = 0; place < duckdb_data_chunk_get_size(chunk); ++place) {
      ResultRow row(duckdb_data_chunk_get_column_count(chunk));
      for (size_t column = 0; column < row.size(); ++column) {
        NDT_ASSIGN_OR_RETURN(row[column], ValueAt(duckdb_data_chunk_get_vector(chunk, column), place));
      }
      NDT_RETURN_IF_ERROR(take(row));
    }
    return absl::OkStatus();
  });
}

// Columns are as wide as their first rows need. A longer value is printed whole, and pushes the rest of its line aside.
class AlignedRows {
 public:
  explicit AlignedRows(const std::vector<std::string>& names) : widths_(names.size()), on_right_(names.size()) {
    ResultRow& headings = held_.emplace_back();
    for (const std::string& name : names) headings.push_back({ResultValue::kText, name});
  }

  absl::Status Add(ResultRow& row) {
    held_.push_back(std::move(row));
    return measured_ || held_.size() > kMeasuredRows ? Flush() : absl::OkStatus();
  }

  absl::Status Flush() {
    if (!std::exchange(measured_, true)) Measure();
    for (const ResultRow& row : std::exchange(held_, {})) {
      std::string line;
      for (size_t column = 0; column < row.size(); ++column) {
        const std::string cell = row[column].AsText();
        const std::string padding(widths_[column] - std::min(cell.size(), widths_[column]), ' ');
        const bool last = column + 1 == row.size();
        absl::StrAppend(&line, on_right_[column] ? padding : "", cell, on_right_[column] || last ? "" : padding,
                        last ? "\n" : "  ");
      }
      NDT_RETURN_IF_ERROR(WriteOut(line));
    }
    return absl::OkStatus();
  }

 private:
  static constexpr size_t kMeasuredRows = 1000;
  static constexpr size_t kWidestColumn = 100;

  void Measure() {
    for (const ResultRow& row : held_) {
      for (size_t column = 0; column < row.size(); ++column) {
        widths_[column] = std::clamp(row[column].AsText().size(), widths_[column], kWidestColumn);
        if (row[column].kind == ResultValue::kNumber) on_right_[column] = true;
      }
    }
  }

  std::vector<ResultRow> held_;
  std::vector<size_t> widths_;
  std::vector<bool> on_right_;
  bool measured_ = false;
};

absl::Status PrintAligned(QueryResult& result) {
  AlignedRows rows(result.Names());
  NDT_RETURN_IF_ERROR(ForEachRow(result, [&](ResultRow& row) { return rows.Add(row); }));
  return rows.Flush();
}

absl::Status PrintCsv(QueryResult& result) {
  const auto print = [](const ResultRow& row) {
    const auto field = [](std::string* line, const ResultValue& value) { *line += value.AsCsv(); };
    return WriteOut(absl::StrJoin(row, ",", field) + "\n");
  };
  ResultRow headings;
  for (const std::string& name : result.Names()) headings.push_back({ResultValue::kText, name});
  NDT_RETURN_IF_ERROR(print(headings));
  return ForEachRow(result, print);
}

// Leaves the document open, so that one cut short by an error cannot pass for whole.
absl::Status PrintJsonRows(QueryResult& result) {
  std::vector<std::string> keys;
  std::set<std::string> taken;
  for (const std::string& name : result.Names()) {
    std::string key = name;
    for (int number = 1; !taken.insert(key).second; ++number) key = absl::StrCat(name, "_", number);
    keys.push_back(JsonString(key));
  }
  NDT_RETURN_IF_ERROR(WriteOut(absl::StrCat("{\n  \"columns\": [", absl::StrJoin(keys, ", "), "],\n  \"rows\": [")));
  const char* separator = "";
  return ForEachRow(result, [&](const ResultRow& row) {
    std::string line = absl::StrCat(std::exchange(separator, ","), "\n    {");
    for (size_t i = 0; i < row.size(); ++i) absl::StrAppend(&line, i == 0 ? "" : ", ", keys[i], ": ", row[i].AsJson());
    return WriteOut(line + "}");
  });
}

absl::Status PrintNotes(std::vector<std::string> notes, bool json) {
  if (json) {
    for (std::string& note : notes) note = JsonString(note);
    return WriteOut(absl::StrCat("\n  ],\n  \"notes\": [", absl::StrJoin(notes, ", "), "]\n}\n"));
  }
  std::fflush(stdout);
  for (const std::string& note : notes) std::cerr << "Note: " << note << "\n";
  return absl::OkStatus();
}

absl::StatusOr<std::string> QueryText(const std::string& argument) {
  std::string text = argument == "-" ? std::string(std::istreambuf_iterator<char>(std::cin), {}) : argument;
  if (text.starts_with("\xef\xbb\xbf")) text.erase(0, 3);
  // DuckDB would stop at the first zero byte, and run what came before.
  if (text.find('\0') == std::string::npos) return text;
  return absl::InvalidArgumentError("the query holds zero bytes; save it as UTF-8");
}

}  // namespace

absl::Status PrintQuery(const TablesRequest& request) {
  NDT_ASSIGN_OR_RETURN(const std::string query, QueryText(request.query));
  TableSource source;
  ParquetFolder exported;
  Database database;
  NDT_RETURN_IF_ERROR(database.Open(source));
  const bool of_export = IsParquetExport(request.capture);
  if (of_export) {
    NDT_RETURN_IF_ERROR(exported.Open(request, database, source));
  } else {
    NDT_RETURN_IF_ERROR(source.Open(request));
    for (const Table& table : Tables()) {
      NDT_RETURN_IF_ERROR(database.Execute(absl::StrFormat("CREATE VIEW %1$s AS FROM scan_%1$s()", table.name)));
    }
  }
  const bool json = !request.json.empty();
  NDT_RETURN_IF_ERROR(database.Query(query, json ? PrintJsonRows : request.csv.empty() ? PrintAligned : PrintCsv));
  if (source.kernels_were_read && of_export) exported.NoteLackingKernels(source);
  if (source.kernels_were_read) source.NoteLackingKernels("`ndtrace-cli fetch --ranks R -o CAPTURE` adds them.");
  return PrintNotes(source.Notes(), json);
}

}  // namespace ndtrace
