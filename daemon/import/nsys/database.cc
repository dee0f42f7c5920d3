#include "daemon/import/nsys/database.h"

#include <sqlite3.h>

#include <set>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/status.h"

namespace ndtrace::nsys {
namespace {

constexpr int kMaxValueBytes = 4 << 20;
constexpr int kMaxDefinitionBytes = 64 << 10;
// An export has a few hundred tables, each of which takes some ten instructions to load.
constexpr int64_t kSchemaInstructions = 100'000;
constexpr int64_t kMaxSchemaMemory = 64 << 20;
// A real export takes under one instruction or byte read for each of its bytes.
constexpr int64_t kBudgetPerByte = 4;
constexpr int64_t kLeastBudget = 4 << 20;
constexpr int kInstructionsPerCheck = 1000;
constexpr int kSchemaInstructionsPerCheck = 8;

uint64_t BigEndian(std::string_view bytes) {
  uint64_t value = 0;
  for (const unsigned char byte : bytes) value = value << 8 | byte;
  return value;
}

bool IsCutOff(std::string_view head, uint64_t size) {
  constexpr size_t kHeaderBytes = 100;
  if (head.size() < kHeaderBytes) return true;
  const uint64_t page_bytes = BigEndian(head.substr(16, 2));
  return size < (page_bytes == 1 ? 65'536 : page_bytes) * BigEndian(head.substr(28, 4));
}

// As immutable, the file is read with no lock, and no journal beside it is read or made.
std::string ImmutableUri(const std::filesystem::path& path) {
  std::string uri = "file:";
  for (const unsigned char c : path.native()) absl::StrAppend(&uri, "%", absl::Hex(c, absl::kZeroPad2));
  return uri + "?immutable=1";
}

}  // namespace

bool NsysDatabase::Row::IsNull(int column) const { return sqlite3_column_type(statement_, column) == SQLITE_NULL; }

int64_t NsysDatabase::Row::Integer(int column) const {
  sqlite3_value* value = sqlite3_column_value(statement_, column);
  return sqlite3_value_type(value) == SQLITE_INTEGER ? sqlite3_value_int64(value) : 0;
}

std::string_view NsysDatabase::Row::Bytes(int column) const {
  const void* data = sqlite3_column_blob(statement_, column);
  if (data == nullptr) return {};
  return {static_cast<const char*>(data), static_cast<size_t>(sqlite3_column_bytes(statement_, column))};
}

void NsysDatabase::Finalize::operator()(sqlite3_stmt* statement) const { sqlite3_finalize(statement); }

NsysDatabase::~NsysDatabase() {
  string_.reset();
  sqlite3_close(database_);
}

absl::Status NsysDatabase::Failure() const {
  const int code = budget_ < 0 ? SQLITE_INTERRUPT : sqlite3_errcode(database_);
  if (code == SQLITE_TOOBIG) return absl::ResourceExhaustedError("has a value or a definition that is too large");
  if (code == SQLITE_INTERRUPT) {
    return absl::ResourceExhaustedError("takes far more work to read than an export of its size; export it again");
  }
  const std::string cause = std::string(sqlite3_errmsg(database_)).substr(0, 200);
  if (code == SQLITE_CANTOPEN || code == SQLITE_IOERR) return absl::UnavailableError("cannot be read: " + cause);
  return absl::DataLossError(absl::StrCat("is a damaged database (", cause, "); export it again"));
}

absl::Status NsysDatabase::Open(const std::filesystem::path& path, std::string_view head) {
  std::error_code error;
  const uint64_t size = std::filesystem::file_size(path, error);
  if (error) return absl::UnavailableError("is a database, which can only be read from a plain file");
  if (IsCutOff(head, size)) return absl::DataLossError("is cut off; copy or export it again");
  constexpr int kFlags = SQLITE_OPEN_READONLY | SQLITE_OPEN_URI | SQLITE_OPEN_NOMUTEX;
  if (sqlite3_open_v2(ImmutableUri(path).c_str(), &database_, kFlags, nullptr) != SQLITE_OK) return Failure();
  sqlite3_db_config(database_, SQLITE_DBCONFIG_DEFENSIVE, 1, nullptr);
  for (const int option :
       {SQLITE_DBCONFIG_TRUSTED_SCHEMA, SQLITE_DBCONFIG_ENABLE_VIEW, SQLITE_DBCONFIG_ENABLE_TRIGGER}) {
    sqlite3_db_config(database_, option, 0, nullptr);
  }
  sqlite3_drop_modules(database_, nullptr);
  sqlite3_limit(database_, SQLITE_LIMIT_LENGTH, kMaxValueBytes);
  sqlite3_limit(database_, SQLITE_LIMIT_SQL_LENGTH, kMaxDefinitionBytes);

  budget_ = kSchemaInstructions;
  most_memory_ = sqlite3_memory_used() + kMaxSchemaMemory;
  const auto check_schema = [](void* self) -> int {
    auto& own = *static_cast<NsysDatabase*>(self);
    return (own.budget_ -= kSchemaInstructionsPerCheck) < 0 || sqlite3_memory_used() > own.most_memory_;
  };
  sqlite3_progress_handler(database_, kSchemaInstructionsPerCheck, check_schema, this);
  const auto ignore = [](const Row&) { return absl::OkStatus(); };
  NDT_RETURN_IF_ERROR(Query("PRAGMA cell_size_check = ON", ignore));
  NDT_RETURN_IF_ERROR(Query("SELECT 1 FROM sqlite_master LIMIT 1", ignore));
  // The file may ask for any size of cache.
  NDT_RETURN_IF_ERROR(Query("PRAGMA cache_size = -2000", ignore));

  budget_ = kLeastBudget + kBudgetPerByte * size;
  const auto check = [](void* self) -> int {
    return (static_cast<NsysDatabase*>(self)->budget_ -= kInstructionsPerCheck) < 0;
  };
  sqlite3_progress_handler(database_, kInstructionsPerCheck, check, this);
  return absl::OkStatus();
}

absl::StatusOr<NsysDatabase::Statement> NsysDatabase::Prepare(const std::string& sql) {
  sqlite3_stmt* statement = nullptr;
  if (sqlite3_prepare_v2(database_, sql.c_str(), -1, &statement, nullptr) != SQLITE_OK) return Failure();
  return Statement(statement);
}

absl::Status NsysDatabase::Run(sqlite3_stmt* statement, Visit visit) {
  const int columns = sqlite3_column_count(statement);
  while (true) {
    const int result = sqlite3_step(statement);
    if (result == SQLITE_DONE) return absl::OkStatus();
    if (result != SQLITE_ROW) return Failure();
    // Rows can share their pages, or a column's default, so a small file can give any amount of data.
    for (int column = 0; column < columns; ++column) {
      sqlite3_value* value = sqlite3_column_value(statement, column);
      const int type = sqlite3_value_type(value);
      if (type == SQLITE_TEXT || type == SQLITE_BLOB) budget_ -= sqlite3_value_bytes(value);
    }
    if (budget_ < 0) return Failure();
    NDT_RETURN_IF_ERROR(visit(Row(statement)));
  }
}

absl::Status NsysDatabase::Query(const std::string& sql, Visit visit) {
  NDT_ASSIGN_OR_RETURN(const Statement statement, Prepare(sql));
  return Run(statement.get(), visit);
}

absl::StatusOr<bool> NsysDatabase::HasTable(const std::string& table) {
  bool found = false;
  const std::string sql = "SELECT type = 'table' AND rootpage > 0 FROM sqlite_master WHERE name = '" + table + "'";
  NDT_RETURN_IF_ERROR(Query(sql, [&](const Row& row) {
    found = true;
    return row.Integer(0) != 0 ? absl::OkStatus()
                               : absl::DataLossError("has a " + table + " that is not a plain table");
  }));
  return found;
}

absl::StatusOr<std::string> NsysDatabase::SelectFrom(const std::string& table,
                                                     std::initializer_list<std::string_view> columns) {
  constexpr int kName = 1, kHidden = 6;
  std::set<std::string, std::less<>> present;
  NDT_RETURN_IF_ERROR(Query("PRAGMA table_xinfo(" + table + ")", [&](const Row& row) {
    present.emplace(row.Bytes(kName));
    return row.Integer(kHidden) == 0 ? absl::OkStatus() : absl::DataLossError("has a computed column in " + table);
  }));
  std::vector<std::string> selected;
  for (std::string_view column : columns) {
    const bool optional = column.ends_with('?');
    column.remove_suffix(optional);
    if (!optional && !present.contains(column)) {
      return absl::DataLossError(absl::StrCat("has no column ", std::string(column), " in ", table,
                                              "; export it with a newer Nsight Systems"));
    }
    selected.push_back(present.contains(column) ? "[" + std::string(column) + "]" : "NULL");
  }
  return absl::StrCat("SELECT ", absl::StrJoin(selected, ", "), " FROM ", table, " NOT INDEXED");
}

absl::Status NsysDatabase::Scan(const std::string& table, std::initializer_list<std::string_view> columns,
                                Visit visit) {
  NDT_ASSIGN_OR_RETURN(const bool found, HasTable(table));
  if (!found) return absl::OkStatus();
  NDT_ASSIGN_OR_RETURN(const std::string sql, SelectFrom(table, columns));
  return Query(sql, visit);
}

absl::StatusOr<std::string> NsysDatabase::String(int64_t id) {
  if (string_ == nullptr) {
    NDT_ASSIGN_OR_RETURN(const std::string sql, SelectFrom("StringIds", {"value", "id"}));
    NDT_ASSIGN_OR_RETURN(string_, Prepare(sql + " WHERE id = ? LIMIT 1"));
  }
  sqlite3_reset(string_.get());
  sqlite3_bind_int64(string_.get(), 1, id);
  std::string text;
  NDT_RETURN_IF_ERROR(Run(string_.get(), [&](const Row& row) {
    text = row.Bytes(0);
    return absl::OkStatus();
  }));
  return text;
}

}  // namespace ndtrace::nsys
