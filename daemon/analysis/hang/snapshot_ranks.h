#pragma once

#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "base/ranks.h"
#include "proto/snapshot.pb.h"

namespace ndtrace {

// The ranks of a snapshot: its processes, or the GPUs of those that drive several. They are sorted by rank, and a
// "node" is an index into the first four vectors, as in WaitGraph.
struct SnapshotRanks {
  std::vector<const pb::ProcessSnapshot*> processes;  // Of a GPU, its share of the process.
  std::vector<const pb::ProcessSnapshot*> whole_processes;
  std::vector<const pb::HostSnapshot*> hosts;
  std::vector<GlobalRank> ranks;
  std::vector<GlobalRank> missing_ranks;
  int64_t newest_wall_ns = 0;
  std::vector<std::unique_ptr<const pb::ProcessSnapshot>> shares;  // Owns the GPUs' shares.

  // Fails if any index or duration in the snapshot is out of range.
  static absl::StatusOr<SnapshotRanks> FromSnapshot(const pb::JobSnapshot& snapshot);

  int size() const { return ranks.size(); }
  bool Ended(int node) const;
  // How much older than the newest snapshot that of an ended node is. Under `run`, a host's last is taken as its
  // processes end, and their silence has gone on since.
  int64_t AgeNs(int node) const;
  // The nodes that have ended, less those that had been stopped or are known to have ended after another.
  std::vector<int> FirstToEnd() const;
};

}  // namespace ndtrace
