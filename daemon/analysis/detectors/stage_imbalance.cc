// Finds a pipeline stage that computes longer than the median stage.

#include "base/statistics.h"
#include "daemon/analysis/detectors/peers.h"

namespace ndtrace {

Detections DetectStageImbalance(const DetectorInput& input) {
  const PeerGroups peers = GroupPeers(input);
  if (input.timeline.mesh.size(kPp) < 2 || peers.groups.size() < 2) return {};
  struct Stage {
    std::span<const int> indices;
    StepSeries compute, blocks;
  };
  std::vector<Stage> stages;
  for (const auto& [stage, group] : peers.groups) {
    stages.push_back({group, MedianSeriesOf(input, group, ComputeTime), MedianSeriesOf(input, group, ThreadBlocks)});
  }
  std::ranges::sort(stages, {}, [](const Stage& stage) { return Median(stage.compute); });
  const Stage &longest = stages.back(), &median = stages[(stages.size() - 1) / 2];
  const Measurement time = CompareSeries("stage_time", Measurement::kNanoseconds, longest.compute, median.compute);
  const Measurement blocks = CompareSeries("thread_blocks", Measurement::kCount, longest.blocks, median.blocks);
  if (!IsSignificant(input, time, kThresholds.long_stage_ratio)) return {};
  std::vector<ComputeExcess> ranks;
  for (const int index : longest.indices) ranks.push_back({index, time, blocks});
  // A rank that is alone in its stage has no peers, so this is the only comparison that can show its GPU to be slow.
  if (ranks.size() == 1 && *blocks.peers > 0 && !ranks.front().has_more_blocks()) {
    return {{ComputeFinding(input.timeline, "slow_gpu", ranks)}};
  }

  // The stage's layers have to go somewhere, so without the fault every stage takes the mean time.
  double mean_ns = 0;
  for (const Stage& stage : stages) mean_ns += Median(stage.compute) / static_cast<double>(stages.size());
  std::vector<double> factors(input.timeline.ranks.size(), 1);
  for (const Stage& stage : stages) {
    for (const int index : stage.indices) factors[index] = Share(mean_ns, Median(stage.compute));
  }
  Finding finding = ComputeFinding(input.timeline, "stage_imbalance", ranks);
  finding.without_fault = ScaleCompute(std::move(factors));
  return {{finding}};
}

}  // namespace ndtrace
