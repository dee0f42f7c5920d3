#pragma once

#include "absl/status/status.h"
#include "daemon/timeline/timeline.h"

namespace ndtrace {

// Fills the timeline's ranks (but for their clocks), groups, world size and missing ranks from its capture's digest
// heads, with warnings about whatever is missing or doubled.
absl::Status CollectRanks(Timeline& timeline);

// Turns one complaint about many ranks into one warning.
class RankWarnings {
 public:
  void Add(const std::string& text, int rank) { ranks_[text].push_back(rank); }
  void AppendTo(std::vector<std::string>& warnings) const;

 private:
  std::map<std::string, std::vector<int>> ranks_;
};

// "rank 3", "ranks 0-3,8". A very long list is cut short.
std::string NameRanks(std::vector<int> ranks);

}  // namespace ndtrace
