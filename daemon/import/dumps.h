#pragma once

#include <filesystem>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "daemon/import/trace.h"

namespace ndtrace {

struct DumpFile {
  std::filesystem::path path;
  RankDump* dump;
};

// Puts the dumps of one job together, with a host for each in the order given, and uses them up.
absl::StatusOr<pb::JobSnapshot> SnapshotOfDumps(std::span<const DumpFile> files, std::vector<std::string>& notes);

}  // namespace ndtrace
