#pragma once

// Reads tables of an SQLite file that may have been made to do harm. Nothing that the file defines is run, be it a
// view, a trigger or a computed column, and the work that it can cause is in proportion to its size.

#include <cstdint>
#include <filesystem>
#include <initializer_list>
#include <memory>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"

struct sqlite3;
struct sqlite3_stmt;

namespace ndtrace::nsys {

inline constexpr std::string_view kSqliteMagic{"SQLite format 3\0", 16};

class NsysDatabase {
 public:
  // Columns go by their place in the scan's list. What it returns is valid until the next row.
  class Row {
   public:
    explicit Row(sqlite3_stmt* statement) : statement_(statement) {}

    bool IsNull(int column) const;
    int64_t Integer(int column) const;  // 0 unless it is one.
    std::string_view Bytes(int column) const;

   private:
    sqlite3_stmt* statement_;
  };
  using Visit = absl::FunctionRef<absl::Status(const Row&)>;

  NsysDatabase() = default;
  NsysDatabase(const NsysDatabase&) = delete;
  NsysDatabase& operator=(const NsysDatabase&) = delete;
  ~NsysDatabase();

  absl::Status Open(const std::filesystem::path& path, std::string_view head);

  absl::StatusOr<bool> HasTable(const std::string& table);
  // A missing table has no rows, since Nsight Systems makes only those that it needs. A column whose name ends in '?'
  // is null in versions that lack it.
  absl::Status Scan(const std::string& table, std::initializer_list<std::string_view> columns, Visit visit);
  // From the table StringIds. Empty if there is none.
  absl::StatusOr<std::string> String(int64_t id);

 private:
  struct Finalize {
    void operator()(sqlite3_stmt* statement) const;
  };
  using Statement = std::unique_ptr<sqlite3_stmt, Finalize>;

  absl::StatusOr<Statement> Prepare(const std::string& sql);
  absl::Status Run(sqlite3_stmt* statement, Visit visit);
  absl::Status Query(const std::string& sql, Visit visit);
  absl::StatusOr<std::string> SelectFrom(const std::string& table, std::initializer_list<std::string_view> columns);
  absl::Status Failure() const;

  sqlite3* database_ = nullptr;
  Statement string_;
  int64_t budget_ = 0;  // Of SQLite's instructions and of bytes read.
  int64_t most_memory_ = 0;
};

}  // namespace ndtrace::nsys
