#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "daemon/node/jobs/options.h"

struct sqlite3;

namespace ndtrace {

inline constexpr int64_t kDefaultHistoryMib = 256;
inline constexpr char kHistoryFile[] = "history.db";

struct HistoryRow {
  enum Kind : uint8_t {
    kJob = 0,       // The body is a JobRecord,
    kHardware = 1,  // an Event,
    kLoss = 2,      // or a sentence about what the history lacks up to the row's time.
  };
  static constexpr int64_t kNoUser = -1;

  Kind kind = kJob;
  uint64_t id = 0;  // A row replaces the one with the same id.
  int64_t uid = kNoUser;
  std::string name;
  int64_t wall_ns = 0;
  std::string body;  // Writing a row without one removes that id.
};

struct RowFilter {
  HistoryRow::Kind kind = HistoryRow::kJob;
  int64_t since_wall_ns = 0;
  std::optional<int64_t> uid;  // Rows of no user pass too.
  std::optional<std::string> name;

  bool Passes(const HistoryRow& row) const;
};

// Returns whether it wants more.
using RowVisitor = std::function<bool(const HistoryRow&)>;

// One SQLite file of rows. Any call may wait for the disk. An error is DataLoss if the file is damaged. Not
// thread-safe.
class HistoryDatabase {
 public:
  // Makes the file if there is none.
  static absl::StatusOr<HistoryDatabase> Open(const std::filesystem::path& path);

  // In one transaction, which also keeps the file within the limits. For size, the oldest rows of the user who holds
  // most make way, and a row of kind kLoss says so.
  absl::Status Write(std::span<const std::shared_ptr<const HistoryRow>> rows, const HistoryOptions& limits,
                     int64_t now_wall_ns);
  // Newest first. Returns how many rows it passed over because their checksums were wrong.
  absl::StatusOr<size_t> Read(const RowFilter& filter, const RowVisitor& visit);

 private:
  absl::Status Put(const HistoryRow& row);
  absl::Status ShrinkTo(int64_t max_bytes);

  std::shared_ptr<sqlite3> connection_;
};

}  // namespace ndtrace
