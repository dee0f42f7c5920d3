#pragma once

#include <string>
#include <vector>

#include "daemon/output/export/export.h"
#include "daemon/output/export/scope.h"
#include "daemon/output/export/trace_file.h"

namespace ndtrace {

struct TracePlan {
  Scope scope;
  std::vector<std::string> notes;
  JobTime origin_ns;  // The job time that becomes 0. Earlier slices are left out.
  uint64_t max_bytes;
  uint32_t sequences;  // How many ranks are written at a time. JSON allows one.
};

struct WrittenTrace {
  uint64_t slices = 0;
  TimeRange times;   // Of the slices that were left out too.
  double share = 1;  // About what share of the scope was written before the file was full.
};

// Stops soon after the file has passed the plan's size.
absl::StatusOr<WrittenTrace> WriteTrace(const Timeline& timeline, const ExportOptions& options, const TracePlan& plan,
                                        TraceFile& file);

}  // namespace ndtrace
