// Finds ranks that get more work than their peers: longer batches, more tokens for their experts, or costlier lookups.

#include "base/statistics.h"
#include "daemon/analysis/detectors/work.h"

namespace ndtrace {
namespace {

// Routing only moves tokens between ranks, so their work adds up to the same in each step. Batches' work does not.
bool RoutingExplains(const DetectorInput& input, const WorkAndSpeed& ranks) {
  if (input.timeline.mesh.size(kEp) < 2) return false;
  StepSeries sums(input.steps.size());
  for (const Comparison& rank : ranks.blocks) std::ranges::transform(sums, rank.own, sums.begin(), std::plus());
  return Jitter(std::array{sums}) <= kThresholds.same_blocks_share * Median(sums);
}

// Without the fault, the work has to go somewhere: in the finding's steps, all peers take their mean time.
std::vector<Delays> DifferencesFromEvenWork(const WorkAndSpeed& ranks, std::span<const Delays> loaded) {
  std::vector<bool> uneven(ranks.work.front().size());
  for (const Delays& rank : loaded) {
    for (const int step : rank.steps) uneven[step] = true;
  }
  std::map<int, StepSeries> means;  // By the first rank of each group.
  const auto work_ns = [&](size_t rank, size_t step) {
    // Where half the ranks are loaded, the others' median peer is a loaded one.
    const double ns = ranks.time[rank].peers[step] * ranks.work[rank][step];
    return ranks.blocks_vary ? ns : std::min(ns, ranks.time[rank].own[step]);
  };
  for (size_t rank = 0; rank < ranks.time.size(); ++rank) {
    const std::span<const int> group = ranks.time[rank].group;
    StepSeries& mean = means.try_emplace(group.front(), uneven.size()).first->second;
    for (size_t step = 0; step < mean.size(); ++step)
      mean[step] += work_ns(rank, step) / static_cast<double>(group.size());
  }
  std::vector<Delays> differences;
  for (size_t rank = 0; rank < ranks.time.size(); ++rank) {
    Delays& own = differences.emplace_back(Delays{rank});
    const StepSeries& mean = means[ranks.time[rank].group.front()];
    for (int step = 0; step < mean.size(); ++step) {
      if (uneven[step]) own.Add(step, ranks.time[rank].own[step] * (1 - Share(mean[step], work_ns(rank, step))));
    }
  }
  return differences;
}

Finding ImbalanceFinding(const DetectorInput& input, const PeerGroups& peers, const WorkAndSpeed& ranks,
                         std::span<const Delays> loaded, bool wander) {
  Finding finding = FindingOfDelays(input, "data_imbalance", "compute_time", ranks.time, loaded, wander);
  const Delays& worst = *std::ranges::max_element(loaded, {}, &Delays::total_ns);
  const Measurement blocks = ranks.blocks[worst.rank].Measure("thread_blocks", Measurement::kCount, worst.steps);
  if (*blocks.peers > 0 && !wander) finding.evidence.push_back(blocks);
  if (!wander && ranks.causes[worst.rank] == "data_dependent_kernels") finding.cause = "data_dependent_kernels";
  if (RoutingExplains(input, ranks)) finding.cause = "expert_routing";
  // Steps in which the batches happen to be even are no exception to the fault.
  if (wander && ranks.blocks_vary) finding.steps.assign(input.steps.begin(), input.steps.end());

  std::vector<Comparison> idle;
  std::vector<Delays> pauses;
  if (HostsPauseForNewShapes(input, peers)) {
    idle = CompareWithPeers(input, peers, [](const StepProfile& step) { return step.time.idle_host; });
    for (size_t rank = 0; rank < idle.size(); ++rank) {
      Delays& own = pauses.emplace_back(Delays{rank});
      const StepSeries ns =
          SeriesOf(input, idle[rank].index, [](const StepProfile& step) { return step.new_shape_ns; });
      for (int step = 0; step < ns.size(); ++step) own.Add(step, std::min(ns[step], idle[rank].own[step]));
    }
    finding.evidence.push_back(
        {"new_shape_pauses", Measurement::kNanoseconds, JointLossNs(input, pauses) / input.steps.size()});
  }
  // Tokens are uneven layer by layer, so the ranks with less work in all are often the last too, and gain nothing.
  const double most = finding.cause == "expert_routing" ? 1 : HUGE_VAL;
  finding.without_fault = [gpu = RemainingShares(input, ranks.time, DifferencesFromEvenWork(ranks, loaded)),
                           host = RemainingShares(input, idle, pauses), most](const GpuTask& task) {
    return TimeFactors{.gpu = IsComputePhase(task.phase) ? std::min(gpu(task), most) : 1, .host = host(task)};
  };
  return finding;
}

}  // namespace

Detections DetectDataImbalance(const DetectorInput& input) {
  const PeerGroups peers = GroupPeers(input);
  if (peers.compared.size() < 2) return {};
  const WorkAndSpeed ranks = DivideWorkAndSpeed(input, peers);
  std::vector<StepSeries> more(ranks.work.size());  // The share of more work that really took the rank longer.
  for (size_t rank = 0; rank < more.size(); ++rank) {
    for (size_t step = 0; step < input.steps.size(); ++step)
      more[rank].push_back(std::min(ranks.work[rank][step], ranks.time[rank].ratio(step)) - 1);
  }
  const double jitter = Jitter(more), least = kThresholds.slow_gpu_ratio - 1;
  std::vector<Delays> always, at_times, all;
  for (size_t rank = 0; rank < more.size(); ++rank) {
    if (ranks.time[rank].group.size() == 1) continue;
    Delays lasting{rank}, single{rank};
    for (const int step : StepsOfLastingExcess(more[rank], least, jitter, more.size()))
      lasting.Add(step, more[rank][step] * ranks.time[rank].peers[step]);
    for (int step = 0; step < input.steps.size(); ++step) {
      if (more[rank][step] >= least) single.Add(step, more[rank][step] * ranks.time[rank].peers[step]);
    }
    if (!lasting.steps.empty()) always.push_back(lasting);
    if (!single.steps.empty()) all.push_back(single);
    if (!single.steps.empty() && lasting.steps.empty()) at_times.push_back(single);
  }
  if (always.empty()) always = TakeFrequentSpikes(input, at_times, more.size());

  // Ranks are named only if the others' long steps add little.
  const double least_ns = kThresholds.min_share_of_step * input.total_ns();
  const double named_ns = JointLossNs(input, always), all_ns = JointLossNs(input, all);
  if (!always.empty() && named_ns >= std::max(least_ns, kThresholds.confined_share * all_ns) &&
      !(ranks.blocks_vary && JointLossNs(input, at_times) > least_ns))
    return {{ImbalanceFinding(input, peers, ranks, always, /*wander=*/false)}};
  if (all_ns < least_ns || all.size() < 2) return {};
  Finding finding = ImbalanceFinding(input, peers, ranks, all, /*wander=*/true);
  if (finding.evidence.front().steps < kThresholds.min_steps) return {};
  return {{finding}};
}

}  // namespace ndtrace
