#include "daemon/analysis/detectors/peers.h"

#include "base/statistics.h"

namespace ndtrace {

StepSeries SeriesOf(const DetectorInput& input, int index, StepQuantity quantity) {
  StepSeries series;
  for (const int step : input.steps) series.push_back(quantity(input.profiles[index].steps[step]));
  return series;
}

StepSeries MedianSeriesOf(const DetectorInput& input, std::span<const int> indices, StepQuantity quantity) {
  StepSeries series;
  for (const int step : input.steps) {
    std::vector<double> values;
    for (const int index : indices) values.push_back(quantity(input.profiles[index].steps[step]));
    series.push_back(Median(std::move(values)));
  }
  return series;
}

Measurement CompareSeries(std::string_view name, Measurement::Unit unit, const StepSeries& own,
                          const StepSeries& peers) {
  StepSeries differences;
  for (size_t step = 0; step < own.size(); ++step) differences.push_back(own[step] - peers[step]);
  const double median = Median(peers), value = median + Median(differences);
  const int steps = std::ranges::count_if(
      differences, [&](double each) { return each > 0 && each >= kThresholds.most_of_excess * (value - median); });
  return {name, unit, value, median, steps};
}

bool IsSignificant(const DetectorInput& input, const Measurement& time, double ratio) {
  return time.steps >= kThresholds.persistent_share * input.steps.size() && time.ratio() >= ratio &&
         time.value - *time.peers >= kThresholds.min_share_of_step * input.step_ns;
}

PeerGroups GroupPeers(const DetectorInput& input) {
  const Timeline& timeline = input.timeline;
  PeerGroups peers;
  for (int index = 0; index < timeline.ranks.size() && input.has_enough_steps(); ++index) {
    const Rank& rank = timeline.ranks[index];
    const auto present = [&](int step) { return input.profiles[index].steps[step].present; };
    if (!std::ranges::all_of(input.steps, present) || !rank.comparable()) {
      peers.excluded.push_back(index);
      continue;
    }
    const int key = timeline.mesh.known(kPp)
                        ? timeline.mesh.Coordinate(rank.rank, kPp)
                        : Median(SeriesOf(input, index, [](const StepProfile& step) { return step.kernels; }));
    peers.groups[key].push_back(index);
    peers.compared.push_back(index);
  }
  return peers;
}

LongComputeRanks FindLongCompute(const DetectorInput& input, const PeerGroups& peers) {
  std::vector<ComputeExcess> found;
  std::map<int, int> normal_ranks;  // By replica.
  for (const auto& [key, group] : peers.groups) {
    const StepSeries compute = MedianSeriesOf(input, group, ComputeTime);
    const StepSeries blocks = MedianSeriesOf(input, group, ThreadBlocks);
    for (const int index : group) {
      const Measurement time =
          CompareSeries("compute_time", Measurement::kNanoseconds, SeriesOf(input, index, ComputeTime), compute);
      if (IsSignificant(input, time, kThresholds.slow_gpu_ratio)) {
        const StepSeries own = SeriesOf(input, index, ThreadBlocks);
        found.push_back({index, time, CompareSeries("thread_blocks", Measurement::kCount, own, blocks)});
      } else {
        ++normal_ranks[ReplicaOf(input.timeline, index)];
      }
    }
  }
  std::ranges::sort(found, std::greater(), [](const ComputeExcess& rank) { return rank.time.ratio(); });
  LongComputeRanks ranks;
  for (const ComputeExcess& rank : found) {
    // The GPUs on every stage of one replica do not fail together, but they do get the same batch.
    const int replica = ReplicaOf(input.timeline, rank.index);
    const bool whole_replica = replica >= 0 && input.timeline.mesh.size(kPp) > 1 && normal_ranks[replica] == 0;
    (rank.has_more_blocks() || whole_replica ? ranks.more_work : ranks.same_work).push_back(rank);
  }
  return ranks;
}

Finding ComputeFinding(const Timeline& timeline, std::string_view kind, std::span<const ComputeExcess> ranks) {
  std::vector<int> indices;
  std::vector<double> factors(timeline.ranks.size(), 1);
  for (const ComputeExcess& rank : ranks) {
    indices.push_back(rank.index);
    factors[rank.index] = 1 / rank.time.ratio();
  }
  Finding finding{kind, {timeline, indices}, {ranks.front().time}};
  if (*ranks.front().blocks.peers > 0) finding.evidence.push_back(ranks.front().blocks);
  finding.without_fault = ScaleCompute(std::move(factors));
  return finding;
}

std::function<TimeFactors(const GpuTask&)> ScaleCompute(std::vector<double> factors) {
  return [factors = std::move(factors)](const GpuTask& task) {
    return TimeFactors{.gpu = IsComputePhase(task.phase) ? factors[task.index] : 1};
  };
}

}  // namespace ndtrace
