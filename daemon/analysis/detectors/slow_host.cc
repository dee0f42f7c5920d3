// Finds ranks whose GPU waits for launches longer than its peers do, while other ranks wait for it.

#include "base/statistics.h"
#include "daemon/analysis/detectors/delays.h"
#include "daemon/analysis/detectors/work.h"

namespace ndtrace {
namespace {

struct HostTimes {
  std::vector<Comparison> idle, busy;
  // By comparison: the excess over the peers in all idle time and in long gaps, as far as it made the rank late.
  std::vector<StepSeries> late, paused;
  double jitter = 0, paused_jitter = 0;
  double bad_step_ns = 0;  // The excess that the usual rank reaches in its bad steps.
};

HostTimes CompareHosts(const DetectorInput& input, const PeerGroups& peers) {
  // Pauses for new shapes are a cost of varying batches, and are reported with those.
  const bool shapes = HostsPauseForNewShapes(input, peers);
  const StepQuantity all = [](const StepProfile& step) { return step.time.idle_host; };
  const StepQuantity known = [](const StepProfile& step) {
    return std::max(step.time.idle_host - step.new_shape_ns, 0.0);
  };
  const StepQuantity all_paused = [](const StepProfile& step) { return step.paused_ns; };
  const StepQuantity known_paused = [](const StepProfile& step) {
    return std::max(step.paused_ns - step.new_shape_ns, 0.0);
  };
  HostTimes hosts{CompareWithPeers(input, peers, shapes ? known : all)};
  hosts.busy = CompareWithPeers(input, peers, [](const StepProfile& step) { return step.host_busy_ns; });
  const std::vector<Comparison> paused = CompareWithPeers(input, peers, shapes ? known_paused : all_paused);
  std::vector<StepSeries> own, own_paused;
  std::vector<double> bad_steps_ns;
  for (size_t rank = 0; rank < hosts.idle.size(); ++rank) {
    hosts.late.emplace_back(), hosts.paused.emplace_back();
    for (size_t step = 0; step < input.steps.size(); ++step) {
      const double late_ns = input.profiles[hosts.idle[rank].index].steps[input.steps[step]].late_ns;
      hosts.late.back().push_back(std::min(hosts.idle[rank].excess(step), late_ns));
      hosts.paused.back().push_back(std::min(paused[rank].excess(step), late_ns));
    }
    own.push_back(hosts.idle[rank].own), own_paused.push_back(paused[rank].own);
    bad_steps_ns.push_back(Quantile(hosts.idle[rank].own, kThresholds.bad_step_quantile) -
                           Median(hosts.idle[rank].peers));
  }
  // With one peer, a fault shows in both ranks' excess; what all ranks suffer together shows in their own times.
  hosts.jitter = std::min(Jitter(hosts.late), Jitter(own));
  hosts.paused_jitter = std::min(Jitter(hosts.paused), Jitter(own_paused));
  hosts.bad_step_ns = Median(bad_steps_ns);
  return hosts;
}

// Has no steps if the rank has no lasting delay.
Delays LastingHostDelays(const DetectorInput& input, const HostTimes& hosts, size_t rank) {
  const Comparison& idle = hosts.idle[rank];
  const double compute_ns = Median(SeriesOf(input, idle.index, ComputeTime));
  const auto [low, high] = kThresholds.slow_host_share_of_step;
  const double least_ns = std::clamp(kThresholds.slow_host_share_of_compute * compute_ns, low * input.median_step_ns,
                                     high * input.median_step_ns);
  const double above_peers_ns = (kThresholds.slow_host_ratio - 1) * Median(idle.peers);
  std::vector<int> steps = StepsOfLastingExcess(
      hosts.late[rank], std::max({least_ns, above_peers_ns, hosts.bad_step_ns}), hosts.jitter, hosts.idle.size());
  // Its peers' hosts are nearly as slow, and only their waits for this one keep them ahead of their GPUs.
  const Measurement wait = idle.Measure("", Measurement::kNanoseconds, steps),
                    busy = hosts.busy[rank].Measure("", Measurement::kNanoseconds, steps);
  const bool launch_bound = compute_ns < kThresholds.launch_bound_compute_share * input.median_step_ns ||
                            *wait.peers > high * input.median_step_ns;
  const bool barely_last = launch_bound && std::min(busy.value, *busy.peers) > 0 &&
                           busy.value - *busy.peers < kThresholds.most_of_excess * (wait.value - *wait.peers);
  if (steps.empty() || barely_last) {
    steps =
        StepsOfLastingExcess(hosts.paused[rank], high * input.median_step_ns, hosts.paused_jitter, hosts.idle.size());
  }
  Delays delays{rank};
  for (const int step : steps) delays.Add(step, std::max(idle.excess(step), 0.0));
  // Hosts have slow spells, so a delay that comes or goes must be larger than one that is always there.
  const bool spell = steps.size() < kThresholds.spell_share_of_steps * input.steps.size() &&
                     Median(delays.lost_ns) < kThresholds.min_spell_share * input.median_step_ns;
  return !spell && delays.total_ns >= low * input.total_ns() ? delays : Delays{rank};
}

Delays HostSpikes(const DetectorInput& input, const HostTimes& hosts, size_t rank) {
  Delays spikes{rank};
  for (int step = 0; step < input.steps.size(); ++step) {
    const double late_ns = hosts.late[rank][step];
    const bool pause = hosts.paused[rank][step] >= kThresholds.most_of_excess * late_ns;
    // Where most steps have a pause on some rank, the pauses are the jitter.
    const double jitter_ns =
        std::min(kThresholds.spike_jitters * hosts.jitter, pause ? hosts.idle[rank].peers[step] : HUGE_VAL);
    const double share = pause ? kThresholds.min_pause_share : kThresholds.min_drag_share;
    if (late_ns >= std::max(share * input.median_step_ns, jitter_ns)) spikes.Add(step, hosts.idle[rank].excess(step));
  }
  return spikes;
}

// A host that waits for a straggler gets ahead of its GPU, and its peers then look late by their ordinary gaps. So a
// delay counts only where no other rank's, on its host or its GPU, is far longer.
void DropDelaysBesideLongerOnes(const DetectorInput& input, const PeerGroups& peers, const HostTimes& hosts,
                                std::vector<Delays>& named) {
  if (named.empty()) return;
  StepSeries host_ns(input.steps.size()), gpu_ns(input.steps.size());
  for (const Delays& rank : named) {
    for (size_t i = 0; i < rank.steps.size(); ++i)
      host_ns[rank.steps[i]] = std::max(host_ns[rank.steps[i]], rank.lost_ns[i]);
  }
  for (const Comparison& rank : CompareWithPeers(input, peers, ComputeTime)) {
    for (size_t step = 0; step < gpu_ns.size() && rank.group.size() > 1; ++step)
      gpu_ns[step] = std::max(gpu_ns[step], rank.excess(step));
  }
  std::erase_if(named, [&](const Delays& rank) {
    double beside_ns = 0;
    for (size_t i = 0; i < rank.steps.size(); ++i) {
      const int step = rank.steps[i];
      const bool pause = hosts.paused[rank.rank][step] >= kThresholds.most_of_excess * rank.lost_ns[i];
      const double longest_ns = std::max(host_ns[step], pause ? 0 : gpu_ns[step]);
      if (longest_ns >= kThresholds.dominant_delay_ratio * rank.lost_ns[i]) beside_ns += rank.lost_ns[i];
    }
    return beside_ns > kThresholds.max_share_beside_longer * rank.total_ns;
  });
}

Finding SlowHostFinding(const DetectorInput& input, const HostTimes& hosts, std::span<const Delays> delays,
                        bool wander) {
  Finding finding = FindingOfDelays(input, "slow_host", "launch_wait", hosts.idle, delays, wander);
  finding.without_fault = [remaining = RemainingShares(input, hosts.idle, delays)](const GpuTask& task) {
    return TimeFactors{.host = remaining(task) < 1 ? 0.0 : 1.0};
  };
  // A small delay may end in a wait that the rank has later in the step, which only the replay can tell.
  const auto [low, high] = kThresholds.slow_host_share_of_step;
  if (!wander && JointLossNs(input, delays) < high * input.total_ns()) finding.least_saving = low;
  return finding;
}

}  // namespace

Detections DetectSlowHost(const DetectorInput& input) {
  const PeerGroups peers = GroupPeers(input);
  if (peers.compared.size() < 2) return {};
  const Capabilities& source = input.timeline.capabilities;
  const auto has_launches = [&](int index) { return input.profiles[index].launch_delay_ns > 0; };
  if (!source.launches || !source.every_kernel || std::ranges::none_of(peers.compared, has_launches))
    return {.not_checked = {{"no_launches"}}};

  const HostTimes hosts = CompareHosts(input, peers);
  std::vector<Delays> named, spikes;
  for (size_t rank = 0; rank < hosts.idle.size(); ++rank) {
    Delays lasting = LastingHostDelays(input, hosts, rank), own_spikes = HostSpikes(input, hosts, rank);
    if (lasting.steps.empty()) {
      if (!own_spikes.steps.empty()) spikes.push_back(std::move(own_spikes));
      continue;
    }
    const std::vector<int> lasting_steps = lasting.steps;
    for (size_t i = 0; i < own_spikes.steps.size(); ++i) {
      if (!std::ranges::binary_search(lasting_steps, own_spikes.steps[i]))
        lasting.Add(own_spikes.steps[i], own_spikes.lost_ns[i]);
    }
    named.push_back(std::move(lasting));
  }
  std::erase_if(spikes, [](const Delays& rank) {
    return rank.steps.size() <= kThresholds.min_steps && Median(rank.lost_ns) < kThresholds.min_wandering_pause_ns;
  });
  std::ranges::move(TakeFrequentSpikes(input, spikes, hosts.idle.size()), std::back_inserter(named));
  DropDelaysBesideLongerOnes(input, peers, hosts, named);
  std::erase_if(spikes, [](const Delays& rank) { return Median(rank.lost_ns) < kThresholds.min_wandering_pause_ns; });

  Detections found;
  if (!named.empty()) found.findings.push_back(SlowHostFinding(input, hosts, named, /*wander=*/false));
  if (SpikesWander(input, spikes)) found.findings.push_back(SlowHostFinding(input, hosts, spikes, /*wander=*/true));
  return found;
}

}  // namespace ndtrace
