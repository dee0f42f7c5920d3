#pragma once

#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "daemon/output/tables/handle.h"
#include "daemon/output/tables/source.h"

namespace ndtrace {

// A statement's rows, which are worked out as they are fetched.
class QueryResult {
 public:
  std::vector<std::string> Names();
  // Stops at the first error, its own or that of `take`.
  absl::Status ForEachChunk(absl::FunctionRef<absl::Status(duckdb_data_chunk)> take);

 private:
  friend class Database;
  Handle<duckdb_result, duckdb_destroy_result> result_;
};

// DuckDB in memory, with a scan of each table. It downloads no extension by itself.
class Database {
 public:
  absl::Status Open(TableSource& source);

  // Runs the statements in turn, and gives `take` the result of the last.
  absl::Status Query(const std::string& sql, absl::FunctionRef<absl::Status(QueryResult&)> take);
  absl::Status Execute(const std::string& sql);
  // For a statement whose result is one BIGINT.
  absl::StatusOr<int64_t> Count(const std::string& sql);

 private:
  Handle<duckdb_database, duckdb_close> database_;
  Handle<duckdb_connection, duckdb_disconnect> connection_;
};

}  // namespace ndtrace
