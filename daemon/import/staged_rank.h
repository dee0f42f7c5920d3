#pragma once

#include <filesystem>
#include <string>

#include "daemon/import/rank_writer.h"

namespace ndtrace {

// A rank of one file, whose records are on disk and whose calls wait to be numbered.
struct StagedRank {
  RankCalls calls;
  std::string host;
  WrittenRank written;
  std::filesystem::path folder;
  std::filesystem::path file;
};

}  // namespace ndtrace
