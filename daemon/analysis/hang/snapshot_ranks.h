#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "base/ranks.h"
#include "proto/snapshot.pb.h"

namespace ndtrace {

// The processes of a snapshot that are ranks. They are sorted by rank, and a "node" is an index into the first three
// vectors, as in WaitGraph.
struct SnapshotRanks {
  std::vector<const pb::ProcessSnapshot*> processes;
  std::vector<const pb::HostSnapshot*> hosts;
  std::vector<GlobalRank> ranks;
  std::vector<GlobalRank> missing_ranks;

  // Fails if any index or duration in the snapshot is out of range.
  static absl::StatusOr<SnapshotRanks> FromSnapshot(const pb::JobSnapshot& snapshot);

  int size() const { return ranks.size(); }
  bool Ended(int node) const;
  // The nodes that have ended, less those that are known to have ended after another.
  std::vector<int> FirstToEnd() const;
};

}  // namespace ndtrace
