#pragma once

// An export is a folder that many nodes and jobs may write to at once:
//
//   TABLE/job=JOB/host=HOST/part-ID.parquet
//   kernels/job=JOB/host=HOST/part-ID-INSTANCE-DEVICE.parquet
//
// Names come from the ids in the capture, so a part that is exported again replaces its own files and no others. Each
// takes its place only once it is whole. No path or name is ever put into SQL: DuckDB gets /proc/self/fd/N.

#include <filesystem>

#include "absl/status/status.h"
#include "base/fd.h"
#include "daemon/output/tables/database.h"

namespace ndtrace {

// Writes the request's tables, and prints what it wrote.
absl::Status WriteParquet(const TablesRequest& request);

bool IsParquetExport(const std::filesystem::path& folder);

// An export that has been opened for queries.
class ParquetFolder {
 public:
  // Adds a view for each table. `source` is the database's, which stays empty, and gets notes.
  absl::Status Open(const TablesRequest& request, Database& database, TableSource& source);
  void NoteLackingKernels(TableSource& source) const;

 private:
  Fd folder_;
  int64_t without_kernels_ = 0;
};

}  // namespace ndtrace
