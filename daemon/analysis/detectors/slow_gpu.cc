// Finds ranks that take longer than their peers to compute the same work.

#include "base/statistics.h"
#include "daemon/analysis/detectors/work.h"

namespace ndtrace {
namespace {

// Each rank's compute, against the time that its peers would take for the same work.
std::vector<Comparison> CompareSpeeds(const WorkAndSpeed& ranks) {
  std::vector<Comparison> speeds = ranks.time;
  for (size_t rank = 0; rank < speeds.size(); ++rank) {
    for (size_t step = 0; step < speeds[rank].peers.size(); ++step) speeds[rank].peers[step] *= ranks.work[rank][step];
  }
  return speeds;
}

// How far the estimate of the work may be off in a step, as a share: the more the work differs, the further.
double WorkError(const WorkAndSpeed& ranks, double work) {
  return ranks.blocks_vary ? kThresholds.most_of_excess * std::abs(work - 1) : 0;
}

Delays GpuSpikes(const WorkAndSpeed& ranks, const Comparison& speed, size_t rank, double jitter) {
  const double least = std::max(kThresholds.slow_step_ratio - 1, kThresholds.spike_jitters * jitter);
  const double own_usual_ns = Quantile(speed.own, kThresholds.baseline_quantile);
  Delays spikes{rank};
  for (int step = 0; step < speed.own.size(); ++step) {
    // Otherwise its peers were fast, as when they have a shared GPU to themselves for a while.
    const bool slowed =
        ranks.blocks_vary || speed.own[step] - own_usual_ns >= kThresholds.most_of_excess * speed.excess(step);
    if (slowed && speed.ratio(step) - 1 >= least + WorkError(ranks, ranks.work[rank][step]))
      spikes.Add(step, speed.excess(step));
  }
  return spikes;
}

Finding SlowGpuFinding(const DetectorInput& input, const WorkAndSpeed& ranks, std::span<const Comparison> speeds,
                       std::span<const Delays> delays, bool wander) {
  const Delays& worst = *std::ranges::max_element(delays, {}, &Delays::total_ns);
  const bool alone = speeds[worst.rank].group.size() == 1;
  const std::string_view name = alone ? "own_compute_time" : ranks.blocks_vary ? "same_work_time" : "compute_time";
  Finding finding = FindingOfDelays(input, "slow_gpu", name, speeds, delays, wander);
  const Measurement blocks = ranks.blocks[worst.rank].Measure("thread_blocks", Measurement::kCount, worst.steps);
  if (*blocks.peers > 0 && !ranks.blocks_vary && !alone) finding.evidence.push_back(blocks);
  if (!wander) finding.cause = ranks.causes[worst.rank];
  finding.without_fault = [remaining = RemainingShares(input, speeds, delays)](const GpuTask& task) {
    return TimeFactors{.gpu = IsComputePhase(task.phase) ? remaining(task) : 1};
  };
  return finding;
}

std::vector<Finding> FindSlowGpus(const DetectorInput& input, const PeerGroups& peers) {
  const WorkAndSpeed ranks = DivideWorkAndSpeed(input, peers);
  const std::vector<Comparison> speeds = CompareSpeeds(ranks);
  std::vector<StepSeries> slowdowns(speeds.size()), own(speeds.size());
  for (size_t rank = 0; rank < speeds.size(); ++rank) {
    const double usual_ns = Median(speeds[rank].own);
    const double best_ns = Quantile(speeds[rank].own, kThresholds.baseline_quantile);
    for (size_t step = 0; step < input.steps.size(); ++step) {
      // A rank with no peer also compares worse while another stage is at its best, without being slower itself.
      const double most = speeds[rank].group.size() == 1 ? Share(speeds[rank].own[step], best_ns) : HUGE_VAL;
      slowdowns[rank].push_back(std::min(speeds[rank].ratio(step), most) - 1);
      own[rank].push_back(std::sqrt(2.0) * Share(speeds[rank].own[step], usual_ns));
    }
  }
  // With one peer, a fault shows in both ranks' slowdowns. The difference of two ranks' own times would not have it.
  const double jitter = std::min(Jitter(slowdowns), Jitter(own));
  std::vector<Delays> named, spikes;
  for (size_t rank = 0; rank < speeds.size(); ++rank) {
    const double least = std::max(kThresholds.slow_gpu_ratio - 1, WorkError(ranks, Median(ranks.work[rank])));
    Delays lasting{rank};
    for (const int step : StepsOfLastingExcess(slowdowns[rank], least, jitter, speeds.size()))
      lasting.Add(step, speeds[rank].excess(step));
    if (lasting.total_ns >= kThresholds.min_share_of_step * input.total_ns()) {
      named.push_back(std::move(lasting));
    } else if (Delays own_spikes = GpuSpikes(ranks, speeds[rank], rank, jitter); !own_spikes.steps.empty()) {
      spikes.push_back(std::move(own_spikes));
    }
  }
  std::ranges::move(TakeFrequentSpikes(input, spikes, speeds.size()), std::back_inserter(named));
  std::vector<Finding> findings;
  if (!named.empty()) findings.push_back(SlowGpuFinding(input, ranks, speeds, named, /*wander=*/false));
  if (SpikesWander(input, spikes)) findings.push_back(SlowGpuFinding(input, ranks, speeds, spikes, /*wander=*/true));
  return findings;
}

}  // namespace

Detections DetectSlowGpu(const DetectorInput& input) {
  const Timeline& timeline = input.timeline;
  const PeerGroups peers = GroupPeers(input);
  Detections found;
  if (peers.compared.size() > 1) found.findings = FindSlowGpus(input, peers);
  if (!peers.excluded.empty()) found.warnings.push_back({"incomplete_ranks", {timeline, peers.excluded}});
  std::vector<int> alone;
  for (const auto& [key, group] : peers.groups) {
    if (group.size() == 1) alone.push_back(group.front());
  }
  if (!alone.empty() && timeline.mesh.world_size > 1) found.not_checked.push_back({"no_peers", {timeline, alone}});
  return found;
}

}  // namespace ndtrace
