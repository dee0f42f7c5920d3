#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "proto/snapshot.pb.h"

namespace ndtrace {

// The processes of a snapshot that are ranks. All vectors but the last run in parallel, by rank.
struct HangRoster {
  std::vector<const pb::ProcessSnapshot*> processes;
  std::vector<const pb::HostSnapshot*> hosts;
  std::vector<int> ranks;
  std::vector<int> missing_ranks;

  // Checks every index and duration too.
  static absl::StatusOr<HangRoster> Of(const pb::JobSnapshot& snapshot);

  int size() const { return ranks.size(); }
  bool Ended(int node) const;
  // Those that have ended, and that no other's end is known to precede.
  std::vector<int> FirstToEnd() const;
};

}  // namespace ndtrace
