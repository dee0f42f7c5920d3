#include "daemon/output/tables/database.h"

#include <algorithm>
#include <atomic>
#include <filesystem>
#include <memory>
#include <new>
#include <random>
#include <thread>

#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "base/status.h"
#include "daemon/output/tables/schema.h"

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

struct ScannedTable {
  const Table& table;
  TableSource& source;
};

// The next of the chosen ranks that no worker of a scan has taken.
using NextRank = std::shared_ptr<std::atomic<size_t>>;

// DuckDB asks for one chunk at a time, whereas readers call back for each row. So the reader runs on a thread of its
// own, which takes turns with DuckDB's: all members belong to the one whose turn it is.
class ScanWorker {
 public:
  explicit ScanWorker(duckdb_init_info info) : scanned_(*static_cast<ScannedTable*>(duckdb_init_get_extra_info(info))) {
    const std::vector<TableColumn>& columns = scanned_.table.columns;
    for (idx_t place = 0; place < duckdb_init_get_column_count(info); ++place) {
      // For count(*), DuckDB asks for a row id that it does not read.
      const idx_t column = duckdb_init_get_column_index(info, place);
      if (column < columns.size()) outputs_.push_back({columns[column].get, place});
    }
  }

  ~ScanWorker() {
    if (!thread_.joinable()) return;
    cancelled_ = true;
    if (!done_) Yield(/*to_reader=*/true);
    thread_.join();
  }

  // No rows mean that there are no more.
  absl::Status Fill(const NextRank& next, duckdb_data_chunk chunk) {
    for (Output& output : outputs_) {
      output.vector = duckdb_data_chunk_get_vector(chunk, output.place);
      output.data = duckdb_vector_get_data(output.vector);
    }
    rows_ = 0;
    if (!thread_.joinable()) thread_ = std::thread([this, next] { Read(*next); });
    if (!done_) Yield(/*to_reader=*/true);
    duckdb_data_chunk_set_size(chunk, rows_);
    return status_;
  }

 private:
  struct Output {
    Cell (*get)(const TableRow&);
    idx_t place;
    duckdb_vector vector = nullptr;
    void* data = nullptr;
  };

  // Gives the turn away, and waits to get it back.
  void Yield(bool to_reader) {
    const absl::MutexLock lock(&mutex_);
    readers_turn_ = to_reader;
    changed_.Signal();
    if (!done_) AwaitTurn(/*as_reader=*/!to_reader);
  }

  void AwaitTurn(bool as_reader) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    while (readers_turn_ != as_reader) changed_.Wait(&mutex_);
  }

  void Read(std::atomic<size_t>& next) {
    {
      const absl::MutexLock lock(&mutex_);
      AwaitTurn(/*as_reader=*/true);
    }
    const std::vector<size_t>& chosen = scanned_.source.chosen;
    const auto take = [this](const TableRow& row) { return Take(row); };
    try {
      for (size_t i = next++; i < chosen.size() && status_.ok() && !cancelled_; i = next++) {
        status_ = scanned_.table.read(scanned_.source, chosen[i], take);
      }
    } catch (const std::bad_alloc&) {
      status_ = absl::ResourceExhaustedError("out of memory while reading a rank; try a larger machine");
    }
    done_ = true;
    Yield(/*to_reader=*/false);
  }

  bool Take(const TableRow& row) {
    for (const Output& output : outputs_) std::visit([&](const auto& value) { Put(output, value); }, output.get(row));
    if (++rows_ == capacity_) Yield(/*to_reader=*/false);
    return !cancelled_;
  }

  template <typename Value>
  void Put(const Output& output, const Value& value) {
    if constexpr (std::is_same_v<Value, std::monostate>) {
      duckdb_vector_ensure_validity_writable(output.vector);
      duckdb_validity_set_row_invalid(duckdb_vector_get_validity(output.vector), rows_);
    } else if constexpr (std::is_arithmetic_v<Value>) {
      static_cast<Value*>(output.data)[rows_] = value;
    } else {
      duckdb_vector_assign_string_element_len(output.vector, rows_, value.data(), value.size());
    }
  }

  const ScannedTable scanned_;
  const idx_t capacity_ = duckdb_vector_size();
  std::vector<Output> outputs_;
  idx_t rows_ = 0;
  absl::Status status_;
  bool cancelled_ = false;
  bool done_ = false;

  absl::Mutex mutex_;
  absl::CondVar changed_;
  bool readers_turn_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

template <typename Value>
void DeleteAs(void* value) {
  delete static_cast<Value*>(value);
}

void BindScan(duckdb_bind_info info) {
  // By TableColumn::Type.
  constexpr duckdb_type kTypes[] = {DUCKDB_TYPE_BOOLEAN, DUCKDB_TYPE_BIGINT, DUCKDB_TYPE_DOUBLE, DUCKDB_TYPE_VARCHAR};
  const auto& [table, source] = *static_cast<ScannedTable*>(duckdb_bind_get_extra_info(info));
  for (const TableColumn& column : table.columns) {
    const TypeHandle type(duckdb_create_logical_type(kTypes[column.type]));
    duckdb_bind_add_result_column(info, column.name, *type);
  }
  // Rough counts, so that a join holds the smaller table in memory and streams the larger.
  idx_t rows = 0;
  for (const size_t index : source.chosen) {
    const pb::DigestHead& head = source.timeline.ranks[index].head();
    rows += IsKernels(table)             ? head.kernels()
            : table.read == ReadRankRow  ? 1
            : table.read == ReadStepRows ? source.timeline.steps.size()
                                         : head.operations();
  }
  duckdb_bind_set_cardinality(info, rows, /*is_exact=*/false);
}

void BeginScan(duckdb_init_info info) {
  const auto& [table, source] = *static_cast<ScannedTable*>(duckdb_init_get_extra_info(info));
  if (IsKernels(table)) source.kernels_were_read = true;
  duckdb_init_set_max_threads(info, std::max<size_t>(source.chosen.size(), 1));
  duckdb_init_set_init_data(info, new NextRank(std::make_shared<std::atomic<size_t>>(0)), DeleteAs<NextRank>);
}

void BeginWorker(duckdb_init_info info) { duckdb_init_set_init_data(info, new ScanWorker(info), DeleteAs<ScanWorker>); }

void ContinueScan(duckdb_function_info info, duckdb_data_chunk chunk) {
  ScanWorker& worker = *static_cast<ScanWorker*>(duckdb_function_get_local_init_data(info));
  const absl::Status status = worker.Fill(*static_cast<NextRank*>(duckdb_function_get_init_data(info)), chunk);
  if (!status.ok()) duckdb_function_set_error(info, absl::StrCat(status.message()).c_str());
}

// Adds the table function scan_NAME(), which reads the source's chosen ranks as a query asks for their rows. Nothing is
// kept between scans. The source must outlive the database.
absl::Status RegisterScan(duckdb_connection connection, const Table& table, TableSource& source) {
  const Handle<duckdb_table_function, duckdb_destroy_table_function> function(duckdb_create_table_function());
  duckdb_table_function_set_name(*function, absl::StrCat("scan_", table.name).c_str());
  duckdb_table_function_set_extra_info(*function, new ScannedTable{table, source}, DeleteAs<ScannedTable>);
  duckdb_table_function_set_bind(*function, BindScan);
  duckdb_table_function_set_init(*function, BeginScan);
  duckdb_table_function_set_local_init(*function, BeginWorker);
  duckdb_table_function_set_function(*function, ContinueScan);
  duckdb_table_function_supports_projection_pushdown(*function, true);
  if (duckdb_register_table_function(connection, *function) == DuckDBSuccess) return absl::OkStatus();
  return absl::InternalError(absl::StrCat("DuckDB refused the table ", table.name));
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
