#include "daemon/analysis/what_if/replicas.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>

namespace ndtrace {
namespace {

// Replicas that share experts wait for each other in every layer, and count as one.
int ReplicaOf(const Timeline& timeline, size_t index) {
  const Mesh& mesh = timeline.mesh;
  return mesh.known(kDp) ? mesh.Coordinate(timeline.ranks[index].rank, kDp) / std::max(mesh.size(kEp), 1) : 0;
}

// By replica: the most that one of its ranks took longer than its stage's mean in the step, waits aside.
std::vector<double> LatenessInStep(const Timeline& timeline, std::span<const RankProfile> profiles, int step,
                                   size_t replicas) {
  const auto own_ns = [&](size_t index) {
    const Breakdown& time = profiles[index].steps[step].time;
    return time.compute + time.copy + time.idle_host;
  };
  std::map<int, std::pair<double, int>> stages;  // The sum, and the number of ranks.
  for (size_t index = 0; index < profiles.size(); ++index) {
    auto& [sum_ns, ranks] = stages[timeline.stages[index]];
    sum_ns += own_ns(index), ++ranks;
  }
  std::vector<double> lateness_ns(replicas);
  for (size_t index = 0; index < profiles.size(); ++index) {
    const auto [sum_ns, ranks] = stages[timeline.stages[index]];
    double& most_ns = lateness_ns[ReplicaOf(timeline, index)];
    most_ns = std::max(most_ns, own_ns(index) - sum_ns / ranks);
  }
  return lateness_ns;
}

// The latest of each replayed step, then the second latest of each, and so on.
std::vector<int> ReplicasLatestFirst(const Timeline& timeline, std::span<const RankProfile> profiles,
                                     const ReplayWindow& window, size_t replicas) {
  std::vector<int> order(replicas);
  std::iota(order.begin(), order.end(), 0);
  std::vector<size_t> best_place(replicas, replicas);
  for (int step = window.first; step < window.first + window.count; ++step) {
    const std::vector<double> lateness_ns = LatenessInStep(timeline, profiles, step, replicas);
    std::ranges::stable_sort(order, std::greater(), [&](int replica) { return lateness_ns[replica]; });
    for (size_t place = 0; place < replicas; ++place)
      best_place[order[place]] = std::min(best_place[order[place]], place);
  }
  std::ranges::stable_sort(order, {}, [&](int replica) { return best_place[replica]; });
  return order;
}

}  // namespace

std::vector<int> ChooseReplayedRanks(const Timeline& timeline, std::span<const RankProfile> profiles,
                                     const ReplayWindow& window, std::span<const std::span<const int>> suspects) {
  size_t replicas = 1;
  for (size_t index = 0; index < profiles.size(); ++index)
    replicas = std::max<size_t>(replicas, ReplicaOf(timeline, index) + 1);
  const std::vector<int> order = ReplicasLatestFirst(timeline, profiles, window, replicas);
  const size_t share = std::max<size_t>(timeline.options.most_ranks_in_full / 4 * replicas / profiles.size(), 1);
  std::set<int> chosen;
  const auto take = [&](size_t count, auto wanted) {
    for (auto replica = order.begin(); replica != order.end() && count > 0; ++replica) {
      if (wanted(*replica)) chosen.insert(*replica), --count;
    }
  };
  for (const std::span<const int> indices : suspects) {
    std::set<int> named;
    for (const int index : indices) named.insert(ReplicaOf(timeline, index));
    take(share, [&](int replica) { return named.contains(replica); });
  }
  take(std::max<size_t>(2 * share - std::min(chosen.size(), share), 2),
       [&](int replica) { return !chosen.contains(replica); });
  std::vector<int> indices;
  for (size_t index = 0; index < profiles.size(); ++index) {
    if (chosen.contains(ReplicaOf(timeline, index))) indices.push_back(index);
  }
  return indices;
}

void KeepWaitsForOtherReplicas(std::span<RankTasks> ranks) {
  const auto for_each_task = [&](auto visit) {
    for (RankTasks& rank : ranks) {
      for (size_t i = 0; i < rank.periods_ns.size(); ++i) {
        Task& task = rank.tasks[i];
        visit(task, std::span(rank.operations).subspan(task.first_operation, task.operations), rank.periods_ns[i]);
      }
    }
  };
  absl::flat_hash_map<uint64_t, int64_t> all_started_ns;  // Of the replayed ranks.
  for_each_task([&](const Task& /*task*/, std::span<const uint64_t> operations, std::pair<int64_t, int64_t> period) {
    for (const uint64_t operation : operations) {
      int64_t& latest_ns = all_started_ns.try_emplace(operation, period.first).first->second;
      latest_ns = std::max(latest_ns, period.first);
    }
  });
  for_each_task([&](Task& task, std::span<const uint64_t> operations, std::pair<int64_t, int64_t> period) {
    for (const uint64_t operation : operations) period.first = std::max(period.first, all_started_ns[operation]);
    if (task.needs_peers) task.times.work_ns = std::max<float>(task.times.work_ns, period.second - period.first);
  });
}

}  // namespace ndtrace
