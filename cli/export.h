#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "daemon/output/export/export.h"

namespace ndtrace {

inline constexpr int kMaxExportStep = 1 << 24;

struct ExportCommand {
  std::filesystem::path capture;
  TimelineOptions timeline;
  ExportOptions output;
  std::optional<ExportFormat> format;  // By default, as the file's extension says.
  bool json = false;
};

absl::StatusOr<ExportFormat> ParseExportFormat(const std::string& text);
absl::StatusOr<Axis> ParseView(const std::string& text);
// "500M", "2GiB", a number of bytes, or "none".
absl::StatusOr<uint64_t> ParseMaxSize(const std::string& text);

absl::Status RunExport(const ExportCommand& command);

}  // namespace ndtrace
