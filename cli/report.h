#pragma once

#include <cstdio>
#include <filesystem>

#include "absl/status/status.h"
#include "daemon/analysis/report.h"
#include "daemon/timeline/timeline.h"

namespace ndtrace {

struct ReportOptions {
  std::filesystem::path capture;
  std::filesystem::path html;  // If not empty, the page is written there too.
  bool json = false;
  bool name_capture = false;  // Adds the capture's path to the JSON.
  std::FILE* out = stdout;
  TimelineOptions timeline;
};

void PrintReport(const Timeline& timeline, const Report& report, const ReportOptions& options);

absl::Status RunReport(const ReportOptions& options);

}  // namespace ndtrace
