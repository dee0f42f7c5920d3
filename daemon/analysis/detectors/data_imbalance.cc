// Finds data-parallel replicas that get more work than the others.

#include "base/statistics.h"
#include "daemon/analysis/detectors/peers.h"

namespace ndtrace {
namespace {

// With batches of unequal cost, a different replica is the slowest in each step, so no rank is named.
std::optional<Finding> FindVaryingBatches(const DetectorInput& input, const PeerGroups& peers) {
  const Timeline& timeline = input.timeline;
  if (timeline.mesh.size(kDp) < 2 || peers.compared.size() < timeline.ranks.size()) return {};
  std::map<int, std::vector<int>> replicas;
  for (const int index : peers.compared) replicas[ReplicaOf(timeline, index)].push_back(index);
  const size_t size = replicas.begin()->second.size();
  if (std::ranges::any_of(replicas, [&](const auto& replica) { return replica.second.size() != size; })) return {};

  StepSeries slowest_ns, median_ns, slowest_blocks, median_blocks;
  std::vector<int> times_slowest(replicas.size());
  for (const int step : input.steps) {
    std::vector<double> compute_ns, blocks;
    for (const auto& [replica, indices] : replicas) {
      compute_ns.push_back(0), blocks.push_back(0);
      for (const int index : indices) {
        compute_ns.back() += ComputeTime(input.profiles[index].steps[step]) / static_cast<double>(size);
        blocks.back() += ThreadBlocks(input.profiles[index].steps[step]);
      }
    }
    const size_t slowest = std::ranges::max_element(compute_ns) - compute_ns.begin();
    ++times_slowest[slowest];
    slowest_ns.push_back(compute_ns[slowest]), slowest_blocks.push_back(blocks[slowest]);
    median_ns.push_back(Median(compute_ns)), median_blocks.push_back(Median(blocks));
  }
  if (std::ranges::max(times_slowest) >= kThresholds.persistent_share * input.steps.size()) return {};
  const ComputeExcess excess{
      .time = CompareSeries("slowest_replica_time", Measurement::kNanoseconds, slowest_ns, median_ns),
      .blocks = CompareSeries("thread_blocks", Measurement::kCount, slowest_blocks, median_blocks)};
  // Without more thread blocks, only a larger excess over a whole pipeline tells a batch from the GPUs' own variation.
  if (!excess.has_more_blocks() && timeline.mesh.size(kPp) == 1) return {};
  const double ratio = kThresholds.slow_gpu_ratio;
  if (!IsSignificant(input, excess.time, excess.has_more_blocks() ? ratio : ratio * ratio)) return {};
  return Finding{"data_imbalance", {}, {excess.time}, (excess.time.value - *excess.time.peers) / input.step_ns};
}

}  // namespace

Detections DetectDataImbalance(const DetectorInput& input) {
  const PeerGroups peers = GroupPeers(input);
  if (const std::optional<Finding> varying = FindVaryingBatches(input, peers)) return {{*varying}};
  const std::vector<ComputeExcess> loaded = FindLongCompute(input, peers).more_work;
  if (loaded.empty()) return {};
  return {{ComputeFinding(input.timeline, "data_imbalance", loaded)}};
}

}  // namespace ndtrace
