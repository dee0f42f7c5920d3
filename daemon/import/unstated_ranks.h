#pragma once

// Works out the ranks of files that do not state theirs.

#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace ndtrace {

// Orders text as people number things, with node9 before node10.
bool NaturallyBefore(std::string_view a, std::string_view b);

struct UnstatedRank {
  std::filesystem::path file;
  std::vector<int> possible;  // The ranks that are in all its process groups, ascending.

  int rank = -1;
  bool arbitrary = false;  // Nothing tells it from another of the possible ones.
};

// Gives each file a rank of its own: by a number in its path if the same one fits every file, else by what is possible.
absl::Status ChooseRanks(std::span<UnstatedRank> files);

}  // namespace ndtrace
