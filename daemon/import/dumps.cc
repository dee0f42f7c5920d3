#include "daemon/import/dumps.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "base/limits.h"
#include "base/status.h"
#include "daemon/import/unstated_ranks.h"

namespace ndtrace {
namespace {

// For groups whose members no dump lists: they are the ranks that have used it, or all ranks for the default group.
void InferMembers(pb::JobSnapshot& snapshot) {
  std::map<uint64_t, std::vector<int>> users;
  for (const pb::HostSnapshot& host : snapshot.hosts()) {
    for (const pb::Communicator& each : host.processes(0).communicators())
      users[each.hash()].push_back(host.processes(0).rank());
  }
  for (auto& [hash, ranks] : users) std::ranges::sort(ranks);
  for (pb::HostSnapshot& host : *snapshot.mutable_hosts()) {
    pb::ProcessSnapshot& process = *host.mutable_processes(0);
    for (pb::Communicator& each : *process.mutable_communicators()) {
      if (!each.members().empty()) continue;
      process.mutable_dump()->set_inferred_members(true);
      std::vector<int>& members = users[each.hash()];
      if (each.name() == "default_pg") {
        members.resize(process.world_size());
        std::iota(members.begin(), members.end(), 0);
      }
      each.mutable_members()->Assign(members.begin(), members.end());
      each.set_size(members.size());
    }
  }
}

}  // namespace

absl::StatusOr<pb::JobSnapshot> SnapshotOfDumps(std::span<const DumpFile> files, std::vector<std::string>& notes) {
  std::vector<UnstatedRank> ranks;
  uint32_t world_size = 0;
  for (const DumpFile& file : files) {
    ranks.push_back({file.path, std::move(file.dump->possible_ranks)});
    world_size = std::max(world_size, file.dump->process.world_size());
  }
  // Where no dump tells the job's size, up to half of them may be missing. A larger number in a name is no rank.
  for (UnstatedRank& each : ranks) {
    if (!each.possible.empty()) continue;
    each.possible.resize(world_size > 0 ? world_size : std::min<size_t>(2 * files.size(), kMaxRanks));
    std::iota(each.possible.begin(), each.possible.end(), 0);
  }
  NDT_RETURN_IF_ERROR(ChooseRanks(ranks));
  for (const UnstatedRank& each : ranks) world_size = std::max<uint32_t>(world_size, each.rank + 1);
  if (const size_t count = std::ranges::count_if(ranks, &UnstatedRank::arbitrary); count > 0) {
    notes.push_back(absl::StrCat("neither the names nor the process groups of ", count,
                                 " dump(s) tell their ranks, so ",
                                 "those numbers are arbitrary; go by the files' names"));
  }
  pb::JobSnapshot snapshot;
  for (size_t i = 0; i < files.size(); ++i) {
    pb::HostSnapshot& host = *snapshot.add_hosts();
    host.set_host("unknown");
    host.set_wall_ns(files[i].dump->latest_ns);
    pb::ProcessSnapshot& process = *host.add_processes() = std::move(files[i].dump->process);
    process.set_rank(ranks[i].rank);
    process.set_world_size(world_size);
    process.mutable_dump()->set_file(files[i].path.string());
    process.mutable_dump()->set_arbitrary_rank(ranks[i].arbitrary);
  }
  InferMembers(snapshot);
  absl::flat_hash_set<uint64_t> listed;
  for (size_t i = 0; i < files.size(); ++i) {
    for (pb::Communicator& communicator : *snapshot.mutable_hosts(i)->mutable_processes(0)->mutable_communicators()) {
      const auto& members = communicator.members();
      communicator.set_rank(std::find(members.begin(), members.end(), ranks[i].rank) - members.begin());
      if (!listed.insert(communicator.hash()).second) communicator.clear_members();
    }
  }
  return snapshot;
}

}  // namespace ndtrace
