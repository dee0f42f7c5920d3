#pragma once

// Compares ranks with their peers, which are the ranks that do the same work. Only a rank's own compute and host are
// compared, never its waits, so the ranks that wait for a straggler do not stand out.

#include <map>
#include <span>
#include <vector>

#include "daemon/analysis/detectors/detector.h"

namespace ndtrace {

using StepSeries = std::vector<double>;  // One value for each of DetectorInput::steps.
using StepQuantity = double (*)(const StepProfile&);

inline double ComputeTime(const StepProfile& step) { return step.time.compute; }
inline double ThreadBlocks(const StepProfile& step) { return step.blocks; }

// In each step, the quantity on one rank, or its median over several. Ranks are positions in Timeline::ranks.
StepSeries SeriesOf(const DetectorInput& input, int index, StepQuantity quantity);
StepSeries MedianSeriesOf(const DetectorInput& input, std::span<const int> indices, StepQuantity quantity);

// `peers` is the median of the peers' series, and `value` exceeds it by the median difference.
Measurement CompareSeries(std::string_view name, Measurement::Unit unit, const StepSeries& own,
                          const StepSeries& peers);

// Whether a time exceeds the peers' by `ratio`, in most steps, and by enough of a step to matter.
bool IsSignificant(const DetectorInput& input, const Measurement& time, double ratio);

// All are empty if there are too few steps to compare.
struct PeerGroups {
  // By pipeline stage or, where the stages are unknown, by the number of kernels in a step.
  std::map<int, std::vector<int>> groups;
  std::vector<int> compared;  // The ranks of all groups.
  std::vector<int> excluded;  // These lost records or steps.
};
PeerGroups GroupPeers(const DetectorInput& input);

// The rank's data-parallel coordinate, or -1 if that is unknown.
inline int ReplicaOf(const Timeline& timeline, int index) {
  return timeline.mesh.Coordinate(timeline.ranks[index].rank, kDp);
}

// A rank that computes longer than its peers.
struct ComputeExcess {
  // Whether more thread blocks account for most of the extra time.
  bool has_more_blocks() const {
    return *blocks.peers > 0 && blocks.ratio() - 1 > kThresholds.most_of_excess * (time.ratio() - 1);
  }

  int index;
  Measurement time;
  Measurement blocks;
};

// The ranks that compute significantly longer than their peers, the worst first.
struct LongComputeRanks {
  std::vector<ComputeExcess> same_work, more_work;
};
LongComputeRanks FindLongCompute(const DetectorInput& input, const PeerGroups& peers);

// One finding for all these ranks, since fixing one of them alone may save nothing. The first gives the evidence.
Finding ComputeFinding(const Timeline& timeline, std::string_view kind, std::span<const ComputeExcess> ranks);

// A Finding::without_fault that multiplies each rank's compute by its factor.
std::function<TimeFactors(const GpuTask&)> ScaleCompute(std::vector<double> factors);

}  // namespace ndtrace
