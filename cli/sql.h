#pragma once

// The commands that need DuckDB. They replace this process with ndtrace-sql, and so return only if they fail.

#include <filesystem>
#include <string>

#include "absl/status/status.h"
#include "cli/export.h"

namespace ndtrace {

struct SqlOptions {
  std::filesystem::path capture;
  TimelineOptions timeline;
  std::string query;
  std::string ranks;
  bool json = false;
};

absl::Status RunSql(const SqlOptions& options);
absl::Status RunParquetExport(const ExportCommand& command);

}  // namespace ndtrace
