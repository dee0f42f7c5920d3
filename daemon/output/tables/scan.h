#pragma once

#include <duckdb.h>

#include "absl/status/status.h"
#include "daemon/output/tables/schema.h"

namespace ndtrace {

// Adds the table function scan_NAME(), which reads the source's chosen ranks as a query asks for their rows. Nothing is
// kept between scans. The source must outlive the database.
absl::Status RegisterScan(duckdb_connection connection, const Table& table, TableSource& source);

}  // namespace ndtrace
