#include "daemon/analysis/detectors/peers.h"

#include "base/statistics.h"

namespace ndtrace {
namespace {

// Joins ranks whose counts of kernels differ by a few to the ranks that they most likely work like. Groups of similar
// size stay apart, since they may be the stages of an unknown pipeline.
std::map<int, std::vector<int>> JoinSimilarGroups(const std::map<int, std::vector<int>>& by_kernels) {
  std::map<int, std::vector<int>> joined;
  int last_kernels = 0;
  for (const auto& [kernels, group] : by_kernels) {
    const double more = Share(kernels - last_kernels, kernels);
    const size_t before = joined.empty() ? 0 : joined.rbegin()->second.size();
    const size_t fewer = std::min(before, group.size()), many = std::max(before, group.size());
    const bool stray = fewer == 1 || 3 * fewer <= many;
    const bool joins = before > 0 && more <= (stray ? kThresholds.similar_kernels : kThresholds.same_kernels);
    std::vector<int>& into = joins ? joined.rbegin()->second : joined[kernels];
    into.insert(into.end(), group.begin(), group.end());
    last_kernels = kernels;
  }
  return joined;
}

// The median of `sorted` without one value that equals `own`.
double MedianOfOthers(const std::vector<double>& sorted, double own) {
  const auto other = [&](size_t place) { return sorted[place] < own ? sorted[place] : sorted[place + 1]; };
  return (other((sorted.size() - 2) / 2) + other((sorted.size() - 1) / 2)) / 2;
}

// For each step, the quantity on these ranks in ascending order.
std::vector<std::vector<double>> SortedByStep(const DetectorInput& input, std::span<const int> indices,
                                              StepQuantity quantity) {
  std::vector<std::vector<double>> sorted;
  for (const int step : input.steps) {
    std::vector<double>& values = sorted.emplace_back();
    for (const int index : indices) values.push_back(quantity(input.profiles[index].steps[step]));
    std::ranges::sort(values);
  }
  return sorted;
}

}  // namespace

StepSeries SeriesOf(const DetectorInput& input, int index, StepQuantity quantity) {
  StepSeries series;
  for (const int step : input.steps) series.push_back(quantity(input.profiles[index].steps[step]));
  return series;
}

StepSeries MedianSeriesOf(const DetectorInput& input, std::span<const int> indices, StepQuantity quantity) {
  StepSeries series;
  for (std::vector<double>& values : SortedByStep(input, indices, quantity))
    series.push_back(Median(std::move(values)));
  return series;
}

PeerGroups GroupPeers(const DetectorInput& input) {
  const Timeline& timeline = input.timeline;
  PeerGroups peers;
  for (int index = 0; index < timeline.ranks.size() && input.has_enough_steps() && input.total_ns() > 0; ++index) {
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
  if (!timeline.mesh.known(kPp)) peers.groups = JoinSimilarGroups(peers.groups);
  return peers;
}

Measurement Comparison::Measure(std::string_view name, Measurement::Unit unit, std::span<const int> steps) const {
  std::vector<double> usual, excesses;
  for (const int step : steps) usual.push_back(peers[step]), excesses.push_back(excess(step));
  return {name, unit, Median(usual) + Median(excesses), Median(usual), static_cast<int>(steps.size())};
}

std::vector<Comparison> CompareWithPeers(const DetectorInput& input, const PeerGroups& peers, StepQuantity quantity) {
  std::vector<Comparison> comparisons;
  if (peers.compared.size() < 2) return comparisons;
  std::vector<std::vector<double>> of_all, of_group;
  for (const auto& [key, group] : peers.groups) {
    if (group.size() > 1) of_group = SortedByStep(input, group, quantity);
    if (group.size() == 1 && of_all.empty()) of_all = SortedByStep(input, peers.compared, quantity);
    for (const int index : group) {
      Comparison& rank = comparisons.emplace_back(Comparison{index, group, SeriesOf(input, index, quantity)});
      for (size_t step = 0; step < rank.own.size(); ++step)
        rank.peers.push_back(MedianOfOthers((group.size() > 1 ? of_group : of_all)[step], rank.own[step]));
    }
  }
  return comparisons;
}

}  // namespace ndtrace
