#include "daemon/analysis/hang/snapshot_ranks.h"

#include <algorithm>
#include <map>
#include <tuple>

#include "base/clock.h"
#include "base/limits.h"
#include "proto/records.h"

namespace ndtrace {
namespace {

// A live process sends a heartbeat every 100 ms.
constexpr int64_t kMissedHeartbeatsNs = 250 * kMillisecond;
constexpr int64_t kHostClocksDifferNs = 500 * kMillisecond;

bool IsWellFormed(const pb::ProcessSnapshot& process) {
  const pb::LedgerSnapshot& ledger = process.ledger();
  const auto is_duration = [](int64_t ns) { return ns >= 0 && ns <= kMaxTime / 4; };
  return std::ranges::all_of(std::array{process.silent_ns(), process.gone_ns(), process.quiet_ns(), process.step_ns()},
                             is_duration) &&
         std::ranges::all_of(ledger.kinds(), [&](auto& kind) { return kind.channel() < ledger.channels().size(); }) &&
         std::ranges::all_of(ledger.history(), [&](uint32_t call) { return call / 2 < ledger.kinds().size(); });
}

// The launcher's RANK, or else the process's rank in its largest communicator. -1 if there is neither.
int RankOfProcess(const pb::ProcessSnapshot& process) {
  const auto& communicators = process.communicators();
  const auto widest = std::ranges::max_element(communicators, {}, &pb::Communicator::size);
  const int rank = process.has_rank() ? process.rank() : widest == communicators.end() ? -1 : widest->rank();
  return rank < kMaxRanks ? rank : -1;
}

}  // namespace

absl::StatusOr<SnapshotRanks> SnapshotRanks::FromSnapshot(const pb::JobSnapshot& snapshot) {
  std::vector<std::tuple<int, const pb::ProcessSnapshot*, const pb::HostSnapshot*>> found;
  int64_t world_size = 0;
  for (const pb::HostSnapshot& host : snapshot.hosts()) {
    if (host.wall_ns() < 0 || host.wall_ns() > kMaxTime || !std::ranges::all_of(host.processes(), IsWellFormed)) {
      return absl::DataLossError("the snapshot is malformed; take another with `ndtrace-cli hang -o DIR`");
    }
    for (const pb::ProcessSnapshot& process : host.processes()) {
      const int rank = RankOfProcess(process);
      if (rank >= 0) found.emplace_back(rank, &process, &host);
      world_size = std::max<int64_t>({world_size, process.world_size(), rank + 1});
      for (const auto& each : process.communicators()) world_size = std::max<int64_t>(world_size, each.size());
    }
  }
  std::ranges::stable_sort(found, {}, [](const auto& each) {
    const pb::ProcessSnapshot& process = *std::get<1>(each);
    return std::tuple(std::get<0>(each), process.communicators().empty(), process.silent_ns());
  });
  SnapshotRanks job;
  int previous = -1;
  for (const auto& [rank, process, host] : found) {
    // A rank's helpers, such as data loaders, inherit its variables.
    if (std::exchange(previous, rank) == rank && process->communicators().empty()) continue;
    if (process->state() == pb::ProcessSnapshot::UNWATCHED) continue;
    job.processes.push_back(process);
    job.hosts.push_back(host);
    job.ranks.push_back(GlobalRank{rank});
  }
  for (int rank = 0; rank < std::min<int64_t>(world_size, kMaxRanks); ++rank) {
    if (!std::ranges::binary_search(job.ranks, GlobalRank{rank})) job.missing_ranks.push_back(GlobalRank{rank});
  }
  return job;
}

bool SnapshotRanks::Ended(int node) const {
  return processes[node]->state() == pb::ProcessSnapshot::DEAD ||
         processes[node]->state() == pb::ProcessSnapshot::EXITED;
}

std::vector<int> SnapshotRanks::FirstToEnd() const {
  const auto heard_ns = [&](int node) { return hosts[node]->wall_ns() - processes[node]->silent_ns(); };
  // When it had certainly ceased to run. Its connection may close much later, once its GPU memory is freed.
  const auto ceased_ns = [&](int node) {
    return std::min(hosts[node]->wall_ns() - processes[node]->gone_ns(), heard_ns(node) + kMissedHeartbeatsNs);
  };
  std::vector<int> ended;
  std::map<const pb::HostSnapshot*, int64_t> first_on_host;
  int64_t first_ns = kMaxTime;
  for (int node = 0; node < size(); ++node) {
    if (!Ended(node)) continue;
    ended.push_back(node);
    int64_t& on_host_ns = first_on_host.try_emplace(hosts[node], kMaxTime).first->second;
    on_host_ns = std::min(on_host_ns, ceased_ns(node));
    first_ns = std::min(first_ns, on_host_ns);
  }
  std::erase_if(ended, [&](int node) {
    return heard_ns(node) > std::min(first_on_host[hosts[node]], first_ns + kHostClocksDifferNs);
  });
  return ended;
}

}  // namespace ndtrace
