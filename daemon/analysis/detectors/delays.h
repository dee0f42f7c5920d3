#pragma once

// Tells a rank's delays from the job's jitter, for hosts and GPUs alike. A delay is lasting, in all steps or a stretch
// of them, or else it comes in spikes, in single steps. Steps here are positions in a StepSeries.

#include <span>
#include <vector>

#include "daemon/analysis/detectors/peers.h"

namespace ndtrace {

// How far a value usually lies from the median of its own series. A fault in up to a third of all values leaves it be.
double Jitter(std::span<const StepSeries> series);

// In how many steps a rank must be delayed for that not to be chance.
size_t MinDelayedSteps(size_t ranks);

// The steps in which one of `ranks` ranks has a lasting excess of `least` or more. Empty if jitter explains it.
std::vector<int> StepsOfLastingExcess(const StepSeries& excess, double least, double jitter, size_t ranks);

// The time that one rank lost, in the steps in which it stands out.
struct Delays {
  void Add(int step, double ns) { steps.push_back(step), lost_ns.push_back(ns), total_ns += ns; }

  size_t rank = 0;  // Its position in the list of comparisons.
  std::vector<int> steps;
  std::vector<double> lost_ns;  // For each of `steps`.
  double total_ns = 0;
};

// What the delays cost together. Ranks that are delayed in the same step wait for the slowest of them only once.
double JointLossNs(const DetectorInput& input, std::span<const Delays> delays);

// Removes and returns the ranks that have far more than their share of the spikes. `ranks` counts those with none too.
std::vector<Delays> TakeFrequentSpikes(const DetectorInput& input, std::vector<Delays>& spikes, size_t ranks);

// Whether spikes that no rank dominates are frequent and costly enough to be one fault that moves from rank to rank.
bool SpikesWander(const DetectorInput& input, std::span<const Delays> spikes);

// One finding for all these ranks, since fixing one of them alone may save nothing. If the delays wander, it names no
// rank, and its evidence is over all of them; otherwise it is that of the rank that lost most. It has no saving yet.
Finding FindingOfDelays(const DetectorInput& input, std::string_view kind, std::string_view measurement,
                        std::span<const Comparison> ranks, std::span<const Delays> delays, bool wander);

// By position in Timeline::ranks and Timeline::steps, what is left of a rank's own time without its delays.
class RemainingShares {
 public:
  RemainingShares(const DetectorInput& input, std::span<const Comparison> ranks, std::span<const Delays> delays);

  double operator()(const GpuTask& task) const {
    return shares_[task.index].empty() ? 1 : shares_[task.index][task.step];
  }

 private:
  std::vector<std::vector<float>> shares_;
};

}  // namespace ndtrace
