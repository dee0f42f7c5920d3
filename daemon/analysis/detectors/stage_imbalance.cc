// Finds a pipeline stage that computes longer than the median stage.

#include "base/statistics.h"
#include "daemon/analysis/detectors/delays.h"
#include "daemon/analysis/detectors/kernel_times.h"

namespace ndtrace {
namespace {

// A rank that is alone in its stage has no peers, so only another stage can show its GPU to be slow. More layers or a
// loss mean more thread blocks, and leave the kernels that both stages run as fast as they were.
bool HasSlowGpu(const Rank& rank, const Rank& other, const Measurement& time, const Measurement& blocks) {
  if (*blocks.peers == 0) return false;
  if (blocks.ratio() - 1 < kThresholds.same_blocks_share || !KnownHandicap(rank, other).empty()) return true;
  const bool more_blocks = blocks.ratio() - 1 > kThresholds.most_of_excess * (time.ratio() - 1);
  const std::optional<double> shared = SharedKernelsRatio(rank, other, 0.5);
  if (!shared) return !more_blocks;
  return *shared >= kThresholds.slow_gpu_ratio &&
         (!more_blocks || time.ratio() >= kThresholds.slow_gpu_ratio * blocks.ratio());
}

}  // namespace

Detections DetectStageImbalance(const DetectorInput& input) {
  const Timeline& timeline = input.timeline;
  const PeerGroups peers = GroupPeers(input);
  if (timeline.mesh.size(kPp) < 2 || peers.groups.size() < 2) return {};
  struct Stage {
    std::vector<int> indices;
    StepSeries compute, blocks;
  };
  std::vector<Stage> stages;
  for (const auto& [stage, group] : peers.groups) {
    stages.push_back({group, MedianSeriesOf(input, group, ComputeTime), MedianSeriesOf(input, group, ThreadBlocks)});
  }
  std::ranges::sort(stages, {}, [](const Stage& stage) { return Median(stage.compute); });
  const Stage &longest = stages.back(), &median = stages[(stages.size() - 1) / 2];
  const Comparison compute{.own = longest.compute, .peers = median.compute};
  StepSeries excess;
  for (size_t step = 0; step < input.steps.size(); ++step) excess.push_back(compute.ratio(step) - 1);
  const double least = kThresholds.long_stage_ratio - 1;
  const std::vector<int> steps = StepsOfLastingExcess(excess, least, Jitter(std::array{excess}), stages.size());
  if (Median(excess) < least || steps.empty()) return {};
  const Measurement time = compute.Measure("stage_time", Measurement::kNanoseconds, steps);
  const Measurement blocks =
      Comparison{.own = longest.blocks, .peers = median.blocks}.Measure("thread_blocks", Measurement::kCount, steps);
  if (time.value - *time.peers < kThresholds.min_share_of_step * input.step_ns) return {};

  Finding finding{"stage_imbalance", {timeline, longest.indices}, {time}};
  for (const int step : steps) finding.steps.push_back(input.steps[step]);
  if (*blocks.peers > 0) finding.evidence.push_back(blocks);
  std::vector<double> factors(timeline.ranks.size(), 1);
  const Rank &rank = timeline.ranks[longest.indices.front()], &other = timeline.ranks[median.indices.front()];
  if (longest.indices.size() == 1 && HasSlowGpu(rank, other, time, blocks)) {
    finding.kind = "slow_gpu";
    finding.cause = KnownHandicap(rank, other);
    factors[rank.index] = 1 / time.ratio();
  } else {
    // The stage's layers have to go somewhere, so without the fault every stage takes the mean time.
    double mean_ns = 0;
    for (const Stage& stage : stages) mean_ns += Median(stage.compute) / static_cast<double>(stages.size());
    for (const Stage& stage : stages) {
      for (const int index : stage.indices) factors[index] = Share(mean_ns, Median(stage.compute));
    }
  }
  finding.without_fault = [factors, steps = finding.steps](const GpuTask& task) {
    const bool changes = IsComputePhase(task.phase) && std::ranges::binary_search(steps, task.step);
    return TimeFactors{.gpu = changes ? factors[task.index] : 1};
  };
  return {{finding}};
}

}  // namespace ndtrace
