// Finds ranks that take longer than their peers to compute the same work.

#include "daemon/analysis/detectors/peers.h"

namespace ndtrace {

Detections DetectSlowGpu(const DetectorInput& input) {
  const Timeline& timeline = input.timeline;
  const PeerGroups peers = GroupPeers(input);
  Detections found;
  const std::vector<ComputeExcess> slow = FindLongCompute(input, peers).same_work;
  if (!slow.empty()) found.findings.push_back(ComputeFinding(timeline, "slow_gpu", slow));

  if (!peers.excluded.empty()) found.warnings.push_back({"incomplete_ranks", {timeline, peers.excluded}});
  std::vector<int> alone;
  for (const auto& [key, group] : peers.groups) {
    if (group.size() == 1) alone.push_back(group.front());
  }
  if (!alone.empty() && timeline.mesh.world_size > 1) found.warnings.push_back({"no_peers", {timeline, alone}});
  return found;
}

}  // namespace ndtrace
