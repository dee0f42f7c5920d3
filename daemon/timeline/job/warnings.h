#pragma once

#include <string>
#include <vector>

#include "daemon/timeline/job/job.h"

namespace ndtrace {

// A stage's result, with what a user should know of its limits.
template <typename T>
struct WithWarnings {
  T value;
  std::vector<std::string> warnings;
};

// "rank 3", "ranks 0-3,8". A very long list is cut short.
std::string NameRanks(const std::vector<GlobalRank>& ranks);

// What the job's recordings lack. What holds for many ranks is said once.
std::vector<std::string> WarningsOfGaps(const RecordedJob& job);

}  // namespace ndtrace
