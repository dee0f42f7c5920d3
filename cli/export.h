#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "daemon/output/export/export.h"

namespace ndtrace {

inline constexpr int kMaxExportStep = 1 << 24;

// The first two are those of ExportFormat.
enum class FileFormat : uint8_t { kPerfetto, kJson, kParquet };

struct ExportCommand {
  std::filesystem::path capture;
  TimelineOptions timeline;
  ExportOptions output;
  std::optional<FileFormat> format;  // By default, as the file's extension says.
  std::string host;                  // Parquet: only this host's part,
  bool local = false;                // or only that of the host that this runs on.
  std::filesystem::path runtime_dir;
  bool json = false;
};

absl::StatusOr<FileFormat> ParseExportFormat(const std::string& text);
absl::StatusOr<Axis> ParseView(const std::string& text);
// "500M", "2GiB", a number of bytes, or "none".
absl::StatusOr<uint64_t> ParseMaxSize(const std::string& text);

// Fails if the command has an option of another format.
absl::Status CheckExportOptions(const ExportCommand& command);

absl::Status RunExport(const ExportCommand& command);

}  // namespace ndtrace
