#include "daemon/analysis/detectors/work.h"

#include "base/statistics.h"
#include "daemon/analysis/detectors/kernel_times.h"

namespace ndtrace {
namespace {

StepSeries RatiosOf(const Comparison& rank) {
  StepSeries ratios;
  for (size_t step = 0; step < rank.own.size(); ++step) ratios.push_back(rank.ratio(step));
  return ratios;
}

double JitterOfRatios(std::span<const Comparison> ranks) {
  std::vector<StepSeries> ratios;
  for (const Comparison& rank : ranks) ratios.push_back(RatiosOf(rank));
  return Jitter(ratios);
}

// A rank with no peer does other work than the rest, so only a change in how it compares with them can show.
void ScaleToOwnBestSteps(std::span<Comparison> ranks) {
  for (Comparison& rank : ranks) {
    if (rank.group.size() > 1) continue;
    const double usual = Quantile(RatiosOf(rank), kThresholds.baseline_quantile);
    for (double& value : rank.peers) value *= usual;
  }
}

// The power of the thread blocks that time grows with. Attention makes it more than 1, and fixed costs less.
double GrowthWithBlocks(const WorkAndSpeed& ranks) {
  std::vector<double> powers;
  for (size_t rank = 0; rank < ranks.time.size(); ++rank) {
    // Two steps of one rank are compared, so that its own speed does not enter.
    for (size_t step = 1; step < ranks.time[rank].own.size(); ++step) {
      const double blocks = std::log(ranks.blocks[rank].ratio(step) / ranks.blocks[rank].ratio(step - 1));
      const double power = std::log(ranks.time[rank].ratio(step) / ranks.time[rank].ratio(step - 1)) / blocks;
      if (std::abs(blocks) >= kThresholds.varying_blocks_share && std::isfinite(power)) powers.push_back(power);
    }
  }
  return powers.empty() ? 1 : std::clamp(Median(std::move(powers)), 0.0, 2.0);
}

// The GPUs on all stages of one replica do not fail together, but they do get the same batch.
void ExplainByReplicas(const Timeline& timeline, WorkAndSpeed& ranks) {
  if (timeline.mesh.size(kPp) < 2 || timeline.mesh.size(kDp) < 2) return;
  const auto replica_of = [&](const Comparison& rank) {
    return timeline.mesh.Coordinate(timeline.ranks[rank.index].rank, kDp);
  };
  std::map<int, StepSeries> least;  // By replica, the smallest ratio among its ranks.
  std::map<int, size_t> sizes;
  for (const Comparison& rank : ranks.time) {
    StepSeries& ratios = least.try_emplace(replica_of(rank), rank.own.size(), HUGE_VAL).first->second;
    for (size_t step = 0; step < ratios.size(); ++step) ratios[step] = std::min(ratios[step], rank.ratio(step));
    ++sizes[replica_of(rank)];
  }
  for (size_t rank = 0; rank < ranks.time.size(); ++rank) {
    const int replica = replica_of(ranks.time[rank]);
    if (replica < 0 || 2 * sizes[replica] * timeline.mesh.size(kDp) <= timeline.mesh.world_size) continue;
    for (size_t step = 0; step < ranks.work[rank].size(); ++step) {
      const double ratio = ranks.time[rank].ratio(step), shared = least[replica][step];
      if (shared >= kThresholds.slow_gpu_ratio && shared - 1 >= kThresholds.most_of_excess * (ratio - 1))
        ranks.work[rank][step] = ratio;
    }
  }
}

// By the first rank of each group, the one whose compute over the recording is the group's median.
std::map<int, int> UsualRanks(const Timeline& timeline, const PeerGroups& peers) {
  std::map<int, int> usual;
  for (const auto& [key, group] : peers.groups) {
    std::vector<std::pair<int64_t, int>> computes;
    for (const int index : group) computes.emplace_back(timeline.ranks[index].head().compute_ns(), index);
    usual[group.front()] = Median(std::move(computes)).second;
  }
  return usual;
}

// Why the rank computes longer than the peer over the whole recording, if its kernels show that to be its work.
std::string_view CauseInKernels(const Timeline& timeline, const Rank& rank, const Rank& peer) {
  const double excess = Share(rank.head().compute_ns(), peer.head().compute_ns()) - 1;
  if (excess < kThresholds.min_share_of_step || !timeline.capabilities.every_kernel) return "";
  if (timeline.mesh.size(kEp) > 1) {
    const std::optional<double> most = SharedKernelsRatio(rank, peer, kThresholds.baseline_quantile);
    if (most && *most - 1 < kThresholds.general_share * excess) return "expert_routing";
  }
  return ExcessIsInDataDependentKernels(rank, peer) ? "data_dependent_kernels" : "";
}

}  // namespace

WorkAndSpeed DivideWorkAndSpeed(const DetectorInput& input, const PeerGroups& peers) {
  const Timeline& timeline = input.timeline;
  WorkAndSpeed ranks{CompareWithPeers(input, peers, ComputeTime), CompareWithPeers(input, peers, ThreadBlocks)};
  ScaleToOwnBestSteps(ranks.time);
  ScaleToOwnBestSteps(ranks.blocks);
  ranks.blocks_vary = JitterOfRatios(ranks.blocks) >= kThresholds.varying_blocks_share;
  const double power = ranks.blocks_vary ? GrowthWithBlocks(ranks) : 1;
  const bool packed = !ranks.blocks_vary && JitterOfRatios(ranks.time) >= kThresholds.packed_batch_jitter;
  const std::map<int, int> usual_ranks = UsualRanks(timeline, peers);
  for (size_t rank = 0; rank < ranks.time.size(); ++rank) {
    const Comparison &time = ranks.time[rank], &blocks = ranks.blocks[rank];
    const Rank &own = timeline.ranks[time.index], &peer = timeline.ranks[usual_ranks.at(time.group.front())];
    // A GPU of another size gets other kernels and grids, so its thread blocks say nothing of its work.
    const std::string_view handicap = KnownHandicap(own, peer);
    const std::string_view cause =
        ranks.causes.emplace_back(handicap.empty() ? CauseInKernels(timeline, own, peer) : handicap);
    const double usual_ratio = std::max(Median(RatiosOf(time)), 1.0);
    StepSeries& work = ranks.work.emplace_back();
    for (size_t step = 0; step < input.steps.size(); ++step) {
      const double ratio = time.ratio(step), more_blocks = blocks.ratio(step) - 1;
      const bool has_more_blocks =
          !ranks.blocks_vary && ratio > 1 && more_blocks > kThresholds.most_of_excess * (ratio - 1);
      if (handicap.empty() && (!cause.empty() || has_more_blocks)) {
        work.push_back(ratio);
      } else if (ranks.blocks_vary) {
        work.push_back(std::pow(blocks.ratio(step), power));
      } else {
        work.push_back(packed ? std::max(ratio / usual_ratio, 1.0) : 1);
      }
    }
  }
  ExplainByReplicas(timeline, ranks);
  return ranks;
}

bool HostsPauseForNewShapes(const DetectorInput& input, const PeerGroups& peers) {
  const auto pauses = [&](int index) {
    const auto paused = [&](int step) { return input.profiles[index].steps[step].new_shape_ns > 0; };
    return std::ranges::count_if(input.steps, paused) >= kThresholds.min_steps;
  };
  return 2 * std::ranges::count_if(peers.compared, pauses) > peers.compared.size() &&
         JitterOfRatios(CompareWithPeers(input, peers, ThreadBlocks)) >= kThresholds.varying_blocks_share;
}

}  // namespace ndtrace
