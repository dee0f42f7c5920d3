#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/ranks.h"
#include "daemon/import/importer.h"

namespace ndtrace {

struct ImportSummary {
  struct Rank {
    GlobalRank rank = kNoRank;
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
  bool of_dumps = false;    // The output is for `hang`, and has no timeline.
  std::vector<Rank> ranks;  // By rank.
  std::vector<PassedOver> passed_over;
  std::vector<std::string> notes;  // The capture keeps these for its report.
};

// A file, folder or archive to import, and what messages call it. The two differ for what was unpacked.
struct ImportSource {
  std::filesystem::path path;
  std::filesystem::path shown;
};

// Called from any thread, one call at a time.
using ImportProgress = std::function<void(size_t files_read, size_t files)>;

// Adds files to a folder that holds one rank's finished segments. They become part of the capture together with the
// segments. This is where the caller writes digests. Called on several threads at once.
using FinishRankFolder = std::function<absl::Status(const std::filesystem::path& folder)>;

// Converts the traces of one job, given as files, folders or archives, into a capture. Dumps become the evidence of a
// hang. On failure `output` is as it was.
absl::StatusOr<ImportSummary> ImportTraces(std::span<const ImportSource> inputs, const std::filesystem::path& output,
                                           const ImportProgress& progress, const FinishRankFolder& finish_rank,
                                           std::span<const Importer> importers = RegisteredImporters());
absl::StatusOr<ImportSummary> ImportTraces(std::span<const std::filesystem::path> inputs,
                                           const std::filesystem::path& output, const ImportProgress& progress,
                                           const FinishRankFolder& finish_rank,
                                           std::span<const Importer> importers = RegisteredImporters());

}  // namespace ndtrace
