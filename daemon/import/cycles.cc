#include "daemon/import/cycles.h"

#include <algorithm>
#include <map>

#include "absl/strings/str_cat.h"
#include "base/clock.h"
#include "base/limits.h"
#include "base/parallel.h"
#include "base/status.h"
#include "base/text.h"
#include "daemon/store/capture.h"

namespace ndtrace {
namespace {

// One cycle of one rank, and what to add to its times and to the numbers of its calls.
struct CyclePiece {
  StagedRank* rank;
  int64_t shift_ns;
  uint64_t first_sequence;
};

// Returns the correlation after the piece's last.
absl::StatusOr<uint32_t> AppendRecords(const CyclePiece& piece, uint32_t first_correlation, RankTrace& joined) {
  NDT_ASSIGN_OR_RETURN(const std::vector<ProcessFiles> files, ListProcesses(piece.rank->folder));
  if (files.empty()) return first_correlation;
  NDT_ASSIGN_OR_RETURN(ProcessReader reader, ProcessReader::Open(files[0].segments));
  pb::Meta meta;
  reader.definitions().CopyTo(meta);
  if (joined.devices.empty()) joined.devices.assign(meta.devices().begin(), meta.devices().end());
  joined.threads.insert(joined.threads.end(), meta.threads().begin(), meta.threads().end());
  CountedNotes repeated;  // The file's own import has made them.
  std::vector<uint32_t> names;
  for (const std::string& name : meta.names()) names.push_back(joined.names.Id(name, repeated));
  uint32_t end = first_correlation;
  reader.ReadWork([&](std::span<const Work> chunk) {
    for (const Work& work : chunk) {
      const uint32_t correlation = work.correlation() != 0 ? first_correlation + work.correlation() : 0;
      end = std::max(end, correlation + 1);
      joined.activities.push_back({work.start_ns + piece.shift_ns, work.end_ns - work.start_ns, work.kind,
                                   work.name < names.size() ? names[work.name] : 0, work.device, work.stream,
                                   correlation, work.size, work.graph_node});
      if (work.launch_ns != 0) joined.launches.push_back({work.launch_ns + piece.shift_ns, work.thread, correlation});
    }
  });
  const Ledger ledger = reader.ReadLedger();
  for (Range range : ledger.ranges) {
    range.begin_ns += piece.shift_ns;
    range.name = joined.range_names.Id(ledger.range_names[range.name], repeated);
    joined.ranges.push_back(range);
  }
  joined.lost_activities += piece.rank->written.lost_activities;
  joined.lacks_activities |= piece.rank->written.lacks_activities;
  return end;
}

void AppendCalls(const CyclePiece& piece, uint32_t first_correlation, RankCalls& joined) {
  std::vector<uint32_t> ids = {0};
  for (pb::Communicator& communicator : piece.rank->calls.communicators) {
    const auto known = std::ranges::find(joined.communicators, communicator.hash(), &pb::Communicator::hash);
    ids.push_back(known - joined.communicators.begin() + 1);
    if (known == joined.communicators.end())
      joined.communicators.emplace_back(std::move(communicator)).set_id(ids.back());
  }
  for (CommunicationCall call : std::exchange(piece.rank->calls.calls, {})) {
    Operation& operation = call.operation;
    operation.communicator = ids[operation.communicator];
    operation.sequence += piece.first_sequence;
    operation.time_ns = std::max<int64_t>(operation.time_ns + piece.shift_ns, 0);
    if (call.has_kernel()) operation.correlation += first_correlation;
    joined.calls.push_back(call);
  }
}

absl::StatusOr<StagedRank> JoinPieces(const std::vector<CyclePiece>& pieces, const std::filesystem::path& folder) {
  const StagedRank& first = *pieces[0].rank;
  RankTrace joined;
  joined.process = first.calls.process;
  uint32_t correlation = 0;
  for (const CyclePiece& piece : pieces) {
    AppendCalls(piece, correlation, joined);
    NDT_ASSIGN_OR_RETURN(correlation, AppendRecords(piece, correlation, joined));
  }
  // The kernels of a graph share their launch.
  std::ranges::sort(joined.launches, {}, &Launch::correlation);
  const auto same = [](const Launch& a, const Launch& b) { return a.correlation == b.correlation; };
  joined.launches.erase(std::unique(joined.launches.begin(), joined.launches.end(), same), joined.launches.end());
  NDT_ASSIGN_OR_RETURN(const WrittenRank written, WriteRankRecords(folder, joined));
  return StagedRank{std::move(joined), first.host, written, folder, first.file};
}

}  // namespace

absl::StatusOr<std::vector<std::vector<StagedRank>>> SplitIntoCycles(std::vector<StagedRank> ranks) {
  const auto rank_of = [](const StagedRank& each) { return each.calls.process.rank(); };
  std::stable_sort(ranks.begin(), ranks.end(), [](const StagedRank& a, const StagedRank& b) {
    return a.written.times.earliest < b.written.times.earliest;
  });
  std::map<int, std::vector<StagedRank*>> by_rank;
  for (StagedRank& each : ranks) {
    std::vector<StagedRank*>& own = by_rank[rank_of(each)];
    if (!own.empty() && own.back()->written.times.latest >= each.written.times.earliest) {
      return absl::FailedPreconditionError(absl::StrCat(own.back()->file.string(), " and ", each.file.string(),
                                                        " are both of rank ", rank_of(each),
                                                        " at the same time; import one job at a time, and no copies"));
    }
    own.push_back(&each);
  }
  if (by_rank.empty()) return std::vector<std::vector<StagedRank>>();
  const std::vector<StagedRank*>& fullest =
      std::ranges::max_element(by_rank, {}, [](const auto& each) { return each.second.size(); })->second;
  std::vector<int64_t> starts_ns;
  for (const StagedRank* each : fullest) starts_ns.push_back(each->written.times.earliest);
  std::vector<std::vector<StagedRank>> cycles(starts_ns.size());
  for (const auto& entry : by_rank) {
    const auto& own = entry.second;
    // Hosts' clocks may differ, so time decides only for a rank that lacks some cycle.
    size_t cycle = 0;
    for (size_t i = 0; i < own.size(); ++i, ++cycle) {
      const auto distance = [&](size_t each) { return std::abs(starts_ns[each] - own[i]->written.times.earliest); };
      while (cycles.size() - cycle > own.size() - i && distance(cycle + 1) < distance(cycle)) ++cycle;
      cycles[cycle].push_back(std::move(*own[i]));
    }
  }
  return cycles;
}

absl::StatusOr<std::vector<StagedRank>> JoinCycles(
    std::vector<std::vector<StagedRank>> cycles,
    const std::function<absl::StatusOr<std::filesystem::path>()>& make_folder, std::vector<std::string>& notes) {
  if (cycles.size() == 1) return std::move(cycles[0]);
  std::map<int, std::vector<CyclePiece>> by_rank;
  int64_t shift_ns = 0;
  uint64_t first_sequence = 0;
  for (std::vector<StagedRank>& cycle : cycles) {
    // All ranks move together, and as far as the one with the least room can.
    int64_t room_ns = kMaxTime;
    for (const StagedRank& rank : cycle) {
      const std::vector<CyclePiece>& own = by_rank[rank.calls.process.rank()];
      if (own.empty()) continue;
      const int64_t ended_ns = own.back().rank->written.times.latest + own.back().shift_ns;
      room_ns = std::min(room_ns, rank.written.times.earliest + shift_ns - ended_ns - kMicrosecond);
    }
    if (room_ns != kMaxTime) shift_ns -= room_ns;
    uint64_t next_sequence = first_sequence;
    for (StagedRank& rank : cycle) {
      by_rank[rank.calls.process.rank()].push_back({&rank, shift_ns, first_sequence});
      for (const CommunicationCall& call : rank.calls.calls)
        next_sequence = std::max(next_sequence, first_sequence + call.operation.sequence + 1);
    }
    first_sequence = next_sequence;
  }
  notes.push_back(absl::StrCat("the traces are of ", cycles.size(),
                               " profiler cycles, which were laid end to end; the ", FormatDuration(-shift_ns),
                               " between them are left out"));
  std::vector<const std::vector<CyclePiece>*> pieces;
  for (const auto& [rank, own] : by_rank) pieces.push_back(&own);
  std::vector<StagedRank> joined(pieces.size());
  NDT_RETURN_IF_ERROR(ParallelFor(pieces.size(), [&](size_t index) {
    NDT_ASSIGN_OR_RETURN(const std::filesystem::path folder, make_folder());
    NDT_ASSIGN_OR_RETURN(joined[index], JoinPieces(*pieces[index], folder));
    return absl::OkStatus();
  }));
  return joined;
}

}  // namespace ndtrace
