#include "daemon/analysis/hang/snapshot_ranks.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>

#include "base/clock.h"
#include "base/limits.h"
#include "daemon/analysis/hang/gpu_ranks.h"
#include "daemon/store/rank_numbers.h"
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

bool HasEnded(const pb::ProcessSnapshot& process) {
  return process.state() == pb::ProcessSnapshot::DEAD || process.state() == pb::ProcessSnapshot::EXITED;
}

struct HostedProcess {
  const pb::ProcessSnapshot* process;
  const pb::HostSnapshot* host;
};

// Under `ndtrace-cli run`, a launcher's restarts all fall into one snapshot. Each attempt has its own communicators.
void DropEarlierAttempts(std::vector<HostedProcess>& all) {
  std::map<const pb::HostSnapshot*, const pb::ProcessSnapshot*> last_heard;
  for (const auto& [process, host] : all) {
    if (process->communicators().empty()) continue;
    const pb::ProcessSnapshot*& last = last_heard.try_emplace(host, process).first->second;
    if (process->silent_ns() < last->silent_ns()) last = process;
  }
  std::set<uint64_t> present;
  std::set<int> present_ranks;
  const auto is_present = [&](const pb::ProcessSnapshot& process) {
    return std::ranges::any_of(process.communicators(),
                               [&](const auto& each) { return present.contains(each.hash()); });
  };
  for (const auto& [process, host] : all) {
    if (HasEnded(*process) && last_heard[host] != process) continue;
    for (const pb::Communicator& each : process->communicators()) present.insert(each.hash());
  }
  for (const auto& [process, host] : all) {
    if (process->has_rank() && is_present(*process)) present_ranks.insert(process->rank());
  }
  std::erase_if(all, [&](const HostedProcess& each) {
    const pb::ProcessSnapshot& process = *each.process;
    return HasEnded(process) && !is_present(process) && process.has_rank() && present_ranks.contains(process.rank());
  });
}

// A rank's helpers, such as data loaders, inherit its variables.
void DropHelpers(std::vector<HostedProcess>& all) {
  std::map<int, const pb::ProcessSnapshot*> main_processes;
  const auto order = [](const pb::ProcessSnapshot* process) {
    return std::pair(process->communicators().empty(), process->silent_ns());
  };
  for (const auto& [process, host] : all) {
    if (!process->has_rank() || process->rank() < 0 || process->rank() >= kMaxRanks) continue;
    const pb::ProcessSnapshot*& main = main_processes.try_emplace(process->rank(), process).first->second;
    if (order(process) < order(main)) main = process;
  }
  std::erase_if(all, [&](const HostedProcess& each) {
    return each.process->communicators().empty() && main_processes[each.process->rank()] != each.process;
  });
}

RankEvidence EvidenceOf(const pb::ProcessSnapshot& process, int gpu, int gpus) {
  return {process.has_rank() ? std::optional(process.rank()) : std::nullopt,
          gpu,
          gpus,
          {process.communicators().pointer_begin(), process.communicators().pointer_end()}};
}

}  // namespace

absl::StatusOr<SnapshotRanks> SnapshotRanks::FromSnapshot(const pb::JobSnapshot& snapshot) {
  std::vector<HostedProcess> all;
  for (const pb::HostSnapshot& host : snapshot.hosts()) {
    if (host.wall_ns() < 0 || host.wall_ns() > kMaxTime || !std::ranges::all_of(host.processes(), IsWellFormed)) {
      return absl::DataLossError("the snapshot is malformed; take another with `ndtrace-cli hang -o DIR`");
    }
    for (const pb::ProcessSnapshot& process : host.processes()) all.push_back({&process, &host});
  }
  DropEarlierAttempts(all);
  int64_t world_size = 0;
  for (const auto& [process, host] : all) world_size = std::max<int64_t>(world_size, process->world_size());
  DropHelpers(all);

  SnapshotRanks job;
  std::vector<std::pair<const pb::ProcessSnapshot*, HostedProcess>> found;
  std::vector<RankEvidence> evidence;
  for (const HostedProcess& whole : all) {
    std::vector<pb::ProcessSnapshot> gpus = SplitByGpu(*whole.process);
    for (size_t gpu = 0; gpu < std::max<size_t>(gpus.size(), 1); ++gpu) {
      if (!gpus.empty()) job.shares.push_back(std::make_unique<pb::ProcessSnapshot>(std::move(gpus[gpu])));
      found.emplace_back(gpus.empty() ? whole.process : job.shares.back().get(), whole);
      evidence.push_back(EvidenceOf(*found.back().first, gpu, std::max<size_t>(gpus.size(), 1)));
    }
    for (const auto& each : whole.process->communicators()) world_size = std::max<int64_t>(world_size, each.size());
  }
  const std::vector<NumberedRank> numbers = NumberRanks(evidence);
  std::vector<size_t> order(found.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {},
                           [&](size_t i) { return std::pair(numbers[i].rank, found[i].first->silent_ns()); });
  for (const size_t i : order) {
    const auto& [process, whole] = found[i];
    const int64_t gpus = numbers[i].source == "order" ? evidence[i].gpus : 1;
    world_size = std::max<int64_t>({world_size, numbers[i].rank + 1, gpus * process->world_size()});
    if (process->state() == pb::ProcessSnapshot::UNWATCHED) continue;
    job.processes.push_back(process);
    job.whole_processes.push_back(whole.process);
    job.hosts.push_back(whole.host);
    job.newest_wall_ns = std::max(job.newest_wall_ns, whole.host->wall_ns());
    job.ranks.push_back(numbers[i].rank);
  }
  for (int rank = 0; rank < std::min<int64_t>(world_size, kMaxRanks); ++rank) {
    if (!std::ranges::binary_search(job.ranks, GlobalRank{rank})) job.missing_ranks.push_back(GlobalRank{rank});
  }
  return job;
}

bool SnapshotRanks::Ended(int node) const { return HasEnded(*processes[node]); }

int64_t SnapshotRanks::AgeNs(int node) const {
  return Ended(node) ? std::min(newest_wall_ns - hosts[node]->wall_ns(), kMaxTime / 4) : 0;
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
    if (!Ended(node) || processes[node]->ended_suspended()) continue;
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
