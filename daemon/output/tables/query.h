#pragma once

#include "absl/status/status.h"
#include "daemon/output/tables/request.h"

namespace ndtrace {

// Runs the request's query on a capture or a Parquet export, and prints its rows as they come.
absl::Status PrintQuery(const TablesRequest& request);

}  // namespace ndtrace
