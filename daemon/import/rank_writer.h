#pragma once

// Writes an imported rank as two segments: its own records at once, and its calls once all ranks have been compared.

#include <filesystem>

#include "absl/status/statusor.h"
#include "daemon/import/trace.h"

namespace ndtrace {

struct WrittenRank {
  RecordCounts stored{};
  uint64_t kernels = 0;
  uint64_t lost_activities = 0;
  bool lacks_activities = false;
  TimeRange times;
  std::vector<pb::Tally> tallies;  // Set by WriteCalls.
};

// Sorts the rank's rows.
absl::StatusOr<WrittenRank> WriteRankRecords(const std::filesystem::path& folder, RankTrace& rank);
absl::Status WriteCalls(const std::filesystem::path& folder, const RankCalls& rank, WrittenRank& written);

}  // namespace ndtrace
