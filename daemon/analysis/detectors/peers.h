#pragma once

// Compares ranks with their peers, which are the ranks that do the same work. Only a rank's own compute and host are
// compared, never its waits, so the ranks that wait for a straggler do not stand out. Both are durations on the rank's
// own clock, so the error between clocks does not enter.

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

// All are empty if there are too few steps to compare.
struct PeerGroups {
  // By pipeline stage or, where the stages are unknown, by the number of kernels in a step.
  std::map<int, std::vector<int>> groups;
  std::vector<int> compared;  // The ranks of all groups.
  std::vector<int> excluded;  // These lost records or steps.
};
PeerGroups GroupPeers(const DetectorInput& input);

// A quantity on one rank, and on the median of its peers.
struct Comparison {
  double excess(size_t step) const { return own[step] - peers[step]; }
  double ratio(size_t step) const { return peers[step] > 0 ? own[step] / peers[step] : 1; }
  // The medians over some steps, which are positions in the series.
  Measurement Measure(std::string_view name, Measurement::Unit unit, std::span<const int> steps) const;

  int index;
  std::span<const int> group;  // It holds `index` too. A rank that is alone in it is compared with all other ranks.
  StepSeries own, peers;
};

// One for each compared rank, group by group, or none if there is only one rank. They point into `peers`.
std::vector<Comparison> CompareWithPeers(const DetectorInput& input, const PeerGroups& peers, StepQuantity quantity);

}  // namespace ndtrace
