// Finds ranks whose GPU waits for launches longer than its peers do.

#include "base/statistics.h"
#include "daemon/analysis/detectors/peers.h"

namespace ndtrace {

Detections DetectSlowHost(const DetectorInput& input) {
  const StepQuantity launch_wait = [](const StepProfile& step) { return step.time.idle_host; };
  const PeerGroups peers = GroupPeers(input);
  size_t min_steps = kThresholds.min_steps;
  for (const size_t size : kThresholds.slow_host_job_sizes) min_steps += peers.compared.size() > size;
  Detections found;
  for (const auto& [key, group] : peers.groups) {
    const std::vector<int>& others = group.size() > 1 ? group : peers.compared;
    const StepSeries median = MedianSeriesOf(input, others, launch_wait);
    const double min_ns = kThresholds.slow_host_share_of_compute * Median(MedianSeriesOf(input, others, ComputeTime));
    std::vector<int> late;
    std::vector<double> factors(input.timeline.ranks.size(), 1);
    std::optional<Measurement> worst;
    for (const int index : group) {
      const Measurement wait =
          CompareSeries("launch_wait", Measurement::kNanoseconds, SeriesOf(input, index, launch_wait), median);
      if (!IsSignificant(input, wait, kThresholds.slow_host_ratio)) continue;
      if (wait.value - *wait.peers < min_ns || wait.steps < min_steps) continue;
      late.push_back(index);
      factors[index] = 1 / wait.ratio();
      if (!worst || wait.value > worst->value) worst = wait;
    }
    if (!worst) continue;
    Finding& finding = found.findings.emplace_back(Finding{"slow_host", {input.timeline, late}, {*worst}});
    finding.without_fault = [factors](const GpuTask& task) { return TimeFactors{.host = factors[task.index]}; };
  }
  return found;
}

}  // namespace ndtrace
