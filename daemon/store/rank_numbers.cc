#include "daemon/store/rank_numbers.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "base/limits.h"

namespace ndtrace {
namespace {

bool IsValidRank(int64_t rank) { return rank >= 0 && rank < kMaxRanks; }

// Equal numbers for those that communicators connect, directly or through others.
std::vector<size_t> ConnectedSets(std::span<const RankEvidence> all) {
  std::vector<size_t> parents(all.size());
  std::iota(parents.begin(), parents.end(), 0);
  const auto root = [&](size_t i) {
    while (parents[i] != i) i = parents[i] = parents[parents[i]];
    return i;
  };
  absl::flat_hash_map<uint64_t, size_t> first_members;
  for (size_t i = 0; i < all.size(); ++i) {
    for (const pb::Communicator* each : all[i].communicators) {
      const size_t other = root(first_members.try_emplace(each->hash(), i).first->second);
      parents[root(i)] = other;
    }
  }
  for (size_t i = 0; i < all.size(); ++i) parents[i] = root(i);
  return parents;
}

// The launcher's ranks that several processes have although they communicate as different ranks. Processes that
// nothing connects, or that have the same place in a communicator, are of different jobs or attempts instead.
std::set<int> InheritedRanks(std::span<const RankEvidence> all) {
  const std::vector<size_t> sets = ConnectedSets(all);
  absl::flat_hash_set<std::pair<int, size_t>> claims;
  absl::flat_hash_map<std::tuple<int, uint64_t, int>, size_t> places;
  std::set<int> inherited;
  for (size_t i = 0; i < all.size(); ++i) {
    if (!all[i].launcher_rank || all[i].gpus > 1) continue;
    const int rank = *all[i].launcher_rank;
    bool has_own_places = true;
    for (const pb::Communicator* each : all[i].communicators) {
      has_own_places &= places.try_emplace({rank, each->hash(), each->rank()}, i).first->second == i;
    }
    if (!claims.emplace(rank, sets[i]).second && has_own_places) inherited.insert(rank);
  }
  return inherited;
}

struct World {
  int size = 0;
  std::map<size_t, int> ranks;  // By index.
};

// The widest communicator that has all of those that communicate.
World FindWorld(std::span<const RankEvidence> all) {
  const size_t members = std::ranges::count_if(all, [](const auto& each) { return !each.communicators.empty(); });
  absl::flat_hash_map<uint64_t, std::map<size_t, int>> comm_ranks;
  World world;
  for (size_t i = 0; i < all.size(); ++i) {
    for (const pb::Communicator* each : all[i].communicators) {
      std::map<size_t, int>& found = comm_ranks[each->hash()];
      if (!IsValidRank(each->rank()) || !found.try_emplace(i, each->rank()).second) continue;
      const int size = std::clamp<int>(std::max<int64_t>(each->size(), members), 1, kMaxRanks);
      if (found.size() == members && size > world.size) world = {size, found};
    }
  }
  return world;
}

}  // namespace

std::vector<NumberedRank> NumberRanks(std::span<const RankEvidence> all) {
  const std::set<int> inherited = InheritedRanks(all);
  std::vector<NumberedRank> numbered(all.size());
  bool needs_world = false;
  for (size_t i = 0; i < all.size(); ++i) {
    const int rank = all[i].launcher_rank.value_or(kNoRank);
    if (IsValidRank(rank) && all[i].gpus == 1 && !inherited.contains(rank)) {
      numbered[i] = {GlobalRank{rank}, "launcher"};
    } else {
      needs_world |= !all[i].communicators.empty();
    }
  }
  const World world = needs_world ? FindWorld(all) : World();
  for (const auto& [i, rank] : world.ranks) numbered[i] = {GlobalRank{rank}, "communicators"};

  // Where each of the launcher's processes has as many GPUs, their ranks follow the processes'.
  const auto is_like_first = [&](const RankEvidence& each) {
    return each.gpus > 1 && each.gpus == all.front().gpus && each.launcher_rank &&
           IsValidRank(int64_t{each.gpus} * *each.launcher_rank) &&
           IsValidRank(int64_t{each.gpus} * *each.launcher_rank + each.gpu);
  };
  const bool by_process = world.ranks.empty() && std::ranges::all_of(all, is_like_first);
  int next = world.size;
  for (const NumberedRank& each : numbered) next = std::max(next, each.rank + 1);
  for (size_t i = 0; i < all.size(); ++i) {
    if (numbered[i].rank != kNoRank) continue;
    const int rank = by_process ? all[i].gpus * all[i].launcher_rank.value_or(0) + all[i].gpu : next++;
    numbered[i] = {GlobalRank{std::min(rank, kMaxRanks - 1)}, "order"};
  }
  return numbered;
}

std::map<uint32_t, uint32_t> GpusOfSeveralRanks(std::span<const pb::Communicator* const> communicators) {
  std::map<uint32_t, uint32_t> gpus;
  std::set<int> devices;
  for (const pb::Communicator* each : communicators) {
    if (!each->has_device() || each->device() < 0 || each->device() >= kMaxDevices) continue;
    gpus[each->id()] = each->device();
    devices.insert(each->device());
  }
  if (devices.size() < 2) gpus.clear();
  return gpus;
}

}  // namespace ndtrace
