#include "daemon/output/tables/database.h"

#include <algorithm>
#include <filesystem>
#include <random>
#include <thread>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "daemon/output/tables/scan.h"

namespace ndtrace {
namespace {

// This may run beside a job, so it takes much less than DuckDB's default of nearly the whole machine.
constexpr char kMemoryLimit[] = "2GB";
constexpr unsigned kMostThreads = 8;

absl::Status ErrorOf(const char* message) {
  return absl::InvalidArgumentError(message != nullptr ? message : "failed");
}

absl::Status Discard(QueryResult& result) {
  return result.ForEachChunk([](duckdb_data_chunk /*chunk*/) { return absl::OkStatus(); });
}

// DuckDB makes it if a query outgrows memory, and removes it again.
std::string SpillFolder() {
  std::error_code error;
  return std::filesystem::temp_directory_path(error) / absl::StrCat("ndtrace-sql-", absl::Hex(std::random_device()()));
}

}  // namespace

std::vector<std::string> QueryResult::Names() {
  std::vector<std::string> names(duckdb_column_count(result_.address()));
  for (size_t i = 0; i < names.size(); ++i) names[i] = duckdb_column_name(result_.address(), i);
  return names;
}

absl::Status QueryResult::ForEachChunk(absl::FunctionRef<absl::Status(duckdb_data_chunk)> take) {
  const bool streams = duckdb_result_is_streaming(*result_);
  for (idx_t number = 0;; ++number) {
    const Handle<duckdb_data_chunk, duckdb_destroy_data_chunk> chunk(
        streams ? duckdb_stream_fetch_chunk(*result_) : duckdb_result_get_chunk(*result_, number));
    if (*chunk == nullptr) break;
    NDT_RETURN_IF_ERROR(take(*chunk));
  }
  const char* error = duckdb_result_error(result_.address());
  return error == nullptr ? absl::OkStatus() : ErrorOf(error);
}

absl::Status Database::Open(TableSource& source) {
  Handle<duckdb_config, duckdb_destroy_config> config;
  duckdb_create_config(config.address());
  const std::pair<const char*, std::string> settings[] = {
      {"memory_limit", kMemoryLimit},
      {"threads", absl::StrCat(std::clamp(std::thread::hardware_concurrency(), 1U, kMostThreads))},
      {"temp_directory", SpillFolder()},
      {"autoinstall_known_extensions", "false"},
      {"autoload_known_extensions", "false"}};
  for (const auto& [name, value] : settings) {
    if (duckdb_set_config(*config, name, value.c_str()) != DuckDBSuccess) {
      return absl::InternalError(absl::StrCat("DuckDB refused the setting ", name));
    }
  }
  if (duckdb_open_ext(nullptr, database_.address(), *config, nullptr) != DuckDBSuccess ||
      duckdb_connect(*database_, connection_.address()) != DuckDBSuccess) {
    return absl::ResourceExhaustedError("DuckDB could not start; see this shell's limits on memory and threads");
  }
  for (const Table& table : Tables()) NDT_RETURN_IF_ERROR(RegisterScan(*connection_, table, source));
  return absl::OkStatus();
}

absl::Status Database::Query(const std::string& sql, absl::FunctionRef<absl::Status(QueryResult&)> take) {
  Handle<duckdb_extracted_statements, duckdb_destroy_extracted> statements;
  const idx_t count = duckdb_extract_statements(*connection_, sql.c_str(), statements.address());
  if (count == 0) {
    const char* error = duckdb_extract_statements_error(*statements);
    return ErrorOf(error != nullptr && *error != '\0' ? error : "the query is empty; try `SELECT * FROM ranks`");
  }
  for (idx_t i = 0; i < count; ++i) {
    Handle<duckdb_prepared_statement, duckdb_destroy_prepare> prepared;
    if (duckdb_prepare_extracted_statement(*connection_, *statements, i, prepared.address()) != DuckDBSuccess) {
      return ErrorOf(duckdb_prepare_error(*prepared));
    }
    QueryResult result;
    if (duckdb_execute_prepared_streaming(*prepared, result.result_.address()) != DuckDBSuccess) {
      return ErrorOf(duckdb_result_error(result.result_.address()));
    }
    NDT_RETURN_IF_ERROR(i + 1 == count ? take(result) : Discard(result));
  }
  return absl::OkStatus();
}

absl::Status Database::Execute(const std::string& sql) { return Query(sql, Discard); }

absl::StatusOr<int64_t> Database::Count(const std::string& sql) {
  int64_t count = 0;
  const auto read = [&](duckdb_data_chunk chunk) {
    if (duckdb_data_chunk_get_size(chunk) > 0) {
      count = *static_cast<int64_t*>(duckdb_vector_get_data(duckdb_data_chunk_get_vector(chunk, 0)));
    }
    return absl::OkStatus();
  };
  NDT_RETURN_IF_ERROR(Query(sql, [&](QueryResult& result) { return result.ForEachChunk(read); }));
  return count;
}

}  // namespace ndtrace
