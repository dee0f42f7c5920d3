#include "daemon/node/history/database.h"

#include <sqlite3.h>
#include <zlib.h>

#include <algorithm>
#include <variant>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "base/hash.h"
#include "base/status.h"

namespace ndtrace {
namespace {

constexpr int64_t kSchemaVersion = 1;
// The default journal is used: a write-ahead log is mapped into memory, where a failing disk raises SIGBUS.
constexpr char kSchema[] = R"(
  PRAGMA page_size = 16384;
  PRAGMA auto_vacuum = FULL;
  BEGIN;
  CREATE TABLE history(kind INTEGER, id INTEGER UNIQUE, uid INTEGER, name BLOB, wall_ns INTEGER, checksum INTEGER,
                       body BLOB);
  CREATE INDEX by_time ON history(kind, wall_ns, uid);
  PRAGMA user_version = 1;
  COMMIT;)";
// Someone may be reading the file with the sqlite3 program.
constexpr int kBusyWaitMs = 1000;
// Once the file is full, this share of it is freed at a time.
constexpr int64_t kFreedOneIn = 20;

absl::Status SqliteStatus(sqlite3* connection, int code) {
  if (code == SQLITE_OK || code == SQLITE_DONE) return absl::OkStatus();
  // The statements are fixed, so an error in one means that the schema is not what was written.
  const bool damaged = code == SQLITE_CORRUPT || code == SQLITE_NOTADB || code == SQLITE_ERROR ||
                       code == SQLITE_CONSTRAINT || code == SQLITE_MISMATCH;
  return {damaged ? absl::StatusCode::kDataLoss : absl::StatusCode::kUnavailable, sqlite3_errmsg(connection)};
}

absl::Status RunScript(sqlite3* connection, const char* script) {
  return SqliteStatus(connection, sqlite3_exec(connection, script, nullptr, nullptr, nullptr));
}

using SqlValue = std::variant<std::nullptr_t, int64_t, const std::string*>;

// `take` gets each row of the result, and returns whether it wants more.
absl::Status RunStatement(sqlite3* connection, const char* text, std::initializer_list<SqlValue> values,
                          const std::function<bool(sqlite3_stmt*)>& take = nullptr) {
  sqlite3_stmt* statement = nullptr;
  int code = sqlite3_prepare_v2(connection, text, -1, &statement, nullptr);
  const absl::Cleanup finalize = [&] { sqlite3_finalize(statement); };
  NDT_RETURN_IF_ERROR(SqliteStatus(connection, code));
  int place = 0;
  for (const SqlValue& value : values) {
    ++place;
    if (const auto* number = std::get_if<int64_t>(&value)) sqlite3_bind_int64(statement, place, *number);
    if (const auto* bytes = std::get_if<const std::string*>(&value)) {
      sqlite3_bind_blob64(statement, place, (*bytes)->data(), (*bytes)->size(), SQLITE_STATIC);
    }
  }
  while ((code = sqlite3_step(statement)) == SQLITE_ROW) {
    if (!take(statement)) return absl::OkStatus();
  }
  return SqliteStatus(connection, code);
}

// The first column of the first row, if there is one.
absl::StatusOr<std::optional<int64_t>> SelectNumber(sqlite3* connection, const char* text) {
  std::optional<int64_t> number;
  NDT_RETURN_IF_ERROR(RunStatement(connection, text, {}, [&](sqlite3_stmt* row) {
    number = sqlite3_column_int64(row, 0);
    return false;
  }));
  return number;
}

void ReadBlob(sqlite3_stmt* row, int column, std::string& bytes) {
  const char* data = static_cast<const char*>(sqlite3_column_blob(row, column));
  bytes.assign(data == nullptr ? "" : data, sqlite3_column_bytes(row, column));
}

// SQLite does not notice damage inside a value.
int64_t ChecksumOf(const HistoryRow& row) {
  const auto* bytes = reinterpret_cast<const Bytef*>(row.body.data());
  return static_cast<int64_t>(crc32_z(static_cast<uint32_t>(row.uid), bytes, row.body.size()));
}

}  // namespace

bool RowFilter::Passes(const HistoryRow& row) const {
  return row.kind == kind && row.wall_ns >= since_wall_ns &&
         (!uid || row.uid == *uid || row.uid == HistoryRow::kNoUser) && (!name || row.name == *name);
}

absl::StatusOr<HistoryDatabase> HistoryDatabase::Open(const std::filesystem::path& path) {
  sqlite3* connection = nullptr;
  const int code = sqlite3_open_v2(path.c_str(), &connection, SQLITE_OPEN_READWRITE | SQLITE_OPEN_CREATE, nullptr);
  HistoryDatabase database;
  database.connection_.reset(connection, sqlite3_close);
  NDT_RETURN_IF_ERROR(SqliteStatus(connection, code));
  sqlite3_busy_timeout(connection, kBusyWaitMs);
  NDT_RETURN_IF_ERROR(RunScript(connection, "PRAGMA temp_store = MEMORY; PRAGMA cell_size_check = ON"));
  NDT_ASSIGN_OR_RETURN(const std::optional<int64_t> version, SelectNumber(connection, "PRAGMA user_version"));
  if (version == 0) {
    NDT_RETURN_IF_ERROR(RunScript(connection, kSchema));
  } else if (version != kSchemaVersion) {
    return absl::FailedPreconditionError("it is of another version of ndtraced; move it away to begin a new one");
  }
  return database;
}

absl::Status HistoryDatabase::Put(const HistoryRow& row) {
  const auto id = static_cast<int64_t>(row.id);
  if (row.body.empty()) return RunStatement(connection_.get(), "DELETE FROM history WHERE id = ?", {id});
  return RunStatement(connection_.get(), "INSERT OR REPLACE INTO history VALUES (?, ?, ?, ?, ?, ?, ?)",
                      {int64_t{row.kind}, id, row.uid, &row.name, row.wall_ns, ChecksumOf(row), &row.body});
}

absl::Status HistoryDatabase::Write(std::span<const std::shared_ptr<const HistoryRow>> rows,
                                    const HistoryOptions& limits, int64_t now_wall_ns) {
  sqlite3* connection = connection_.get();
  NDT_RETURN_IF_ERROR(RunScript(connection, "BEGIN IMMEDIATE"));
  const absl::Cleanup roll_back = [&] {
    if (sqlite3_get_autocommit(connection) == 0) RunScript(connection, "ROLLBACK").IgnoreError();
  };
  NDT_RETURN_IF_ERROR(RunStatement(connection, "DELETE FROM history WHERE kind IN (0, 1, 2) AND wall_ns < ?",
                                   {now_wall_ns - limits.max_age_ns}));
  for (const auto& row : rows) NDT_RETURN_IF_ERROR(Put(*row));
  NDT_RETURN_IF_ERROR(ShrinkTo(limits.max_bytes));
  return RunScript(connection, "COMMIT");
}

absl::Status HistoryDatabase::ShrinkTo(int64_t max_bytes) {
  constexpr char kUsedBytes[] =
      "SELECT (page_count - freelist_count) * page_size FROM pragma_page_count, pragma_freelist_count, "
      "pragma_page_size";
  constexpr char kLargestUser[] =
      "SELECT uid FROM history WHERE kind != 2 GROUP BY uid ORDER BY sum(length(body)) DESC LIMIT 1";
  sqlite3* connection = connection_.get();
  while (true) {
    NDT_ASSIGN_OR_RETURN(const std::optional<int64_t> used_bytes, SelectNumber(connection, kUsedBytes));
    if (used_bytes <= max_bytes) return absl::OkStatus();
    NDT_ASSIGN_OR_RETURN(const std::optional<int64_t> uid, SelectNumber(connection, kLargestUser));
    if (!uid) return absl::OkStatus();
    const int64_t wanted_bytes = std::max(max_bytes / kFreedOneIn, (used_bytes.value_or(0) - max_bytes) / 4);
    int64_t freed_bytes = 0, until_wall_ns = 0;
    NDT_RETURN_IF_ERROR(RunStatement(connection,
                                     "SELECT wall_ns, length(body) FROM history WHERE kind != 2 AND uid = ? ORDER BY 1",
                                     {*uid}, [&](sqlite3_stmt* row) {
                                       until_wall_ns = sqlite3_column_int64(row, 0);
                                       return (freed_bytes += sqlite3_column_int64(row, 1)) < wanted_bytes;
                                     }));
    NDT_RETURN_IF_ERROR(RunStatement(connection, "DELETE FROM history WHERE kind != 2 AND uid = ? AND wall_ns <= ?",
                                     {*uid, until_wall_ns}));
    if (sqlite3_changes(connection) == 0) return absl::DataLossError("its rows cannot be removed");
    const std::string what = *uid == HistoryRow::kNoUser ? "hardware events" : absl::StrCat("jobs of uid ", *uid);
    NDT_RETURN_IF_ERROR(Put({.kind = HistoryRow::kLoss,
                             .id = MixBits(1, *uid),
                             .uid = *uid,
                             .wall_ns = until_wall_ns,
                             .body = absl::StrCat(what, " were removed to stay within --history-mib")}));
  }
}

absl::StatusOr<size_t> HistoryDatabase::Read(const RowFilter& filter, const RowVisitor& visit) {
  constexpr char kSelect[] =
      "SELECT id, uid, name, wall_ns, checksum, body FROM history WHERE kind = ?1 AND wall_ns >= ?2 AND "
      "(?3 IS NULL OR uid = ?3 OR uid = -1) AND (?4 IS NULL OR name = ?4) ORDER BY wall_ns DESC";
  const SqlValue uid = filter.uid ? SqlValue(*filter.uid) : SqlValue(nullptr);
  const SqlValue name = filter.name ? SqlValue(&*filter.name) : SqlValue(nullptr);
  size_t damaged = 0;
  HistoryRow row{.kind = filter.kind};
  const auto take = [&](sqlite3_stmt* result) {
    row.id = sqlite3_column_int64(result, 0);
    row.uid = sqlite3_column_int64(result, 1);
    ReadBlob(result, 2, row.name);
    row.wall_ns = sqlite3_column_int64(result, 3);
    ReadBlob(result, 5, row.body);
    if (sqlite3_column_int64(result, 4) == ChecksumOf(row)) return visit(row);
    ++damaged;
    return true;
  };
  NDT_RETURN_IF_ERROR(
      RunStatement(connection_.get(), kSelect, {int64_t{filter.kind}, filter.since_wall_ns, uid, name}, take));
  return damaged;
}

}  // namespace ndtrace
