#pragma once

// Writes a timeline as a trace that Perfetto opens. docs/export.md describes what it holds.

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "daemon/timeline/timeline.h"

namespace ndtrace {

enum class ExportFormat : uint8_t { kPerfetto, kJson };

struct ExportOptions {
  std::filesystem::path path;
  ExportFormat format = ExportFormat::kPerfetto;
  Axis view = kNoAxis;
  std::string ranks;                                              // For SelectRanks; empty for all.
  std::vector<int> steps;                                         // Ascending; empty for all.
  std::optional<uint64_t> max_bytes;                              // By default, what the format's viewers open.
  std::function<void(size_t ranks_done, size_t ranks)> progress;  // Several threads may call it.
};

struct ExportResult {
  uint64_t bytes = 0;
  uint64_t slices = 0;
  std::vector<GlobalRank> ranks;
  std::vector<int> steps;
  std::vector<std::string> left_out;  // To fit the size: "launches", "kernels", "steps", "ranks" or "time".
  std::vector<std::string> notes;     // Printable. The trace shows them too.
};

// Of `indices` in Timeline::ranks, keeps those that `selection` names, as for SelectRanks. Fails if none is left.
absl::Status KeepSelectedRanks(const Timeline& timeline, const std::string& selection, std::vector<size_t>& indices);

// The file is never larger than the limit. On failure, what was at the path is untouched.
absl::StatusOr<ExportResult> Export(const Timeline& timeline, const ExportOptions& options);

}  // namespace ndtrace
