#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace ndtrace {

struct ImportSummary {
  struct Rank {
    int rank = 0;
    std::string host;
    std::filesystem::path file;
    uint64_t kernels = 0;
    uint64_t operations = 0;
  };
  struct PassedOver {
    std::filesystem::path file;
    std::string reason;  // Follows the file's name.
  };

  std::string source;
  std::vector<Rank> ranks;  // By rank.
  std::vector<PassedOver> passed_over;
  std::vector<std::string> notes;  // The capture keeps these for its report.
};

// Called from any thread, one call at a time.
using ImportProgress = std::function<void(size_t files_read, size_t files)>;

// Converts the traces of one job, given as files or folders, into a capture. On failure `output` is as it was.
absl::StatusOr<ImportSummary> ImportTraces(std::span<const std::filesystem::path> inputs,
                                           const std::filesystem::path& output, const ImportProgress& progress);

}  // namespace ndtrace
