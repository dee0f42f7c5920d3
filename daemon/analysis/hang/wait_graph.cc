#include "daemon/analysis/hang/wait_graph.h"

#include <algorithm>
#include <limits>

#include "absl/container/flat_hash_map.h"
#include "proto/records.h"

namespace ndtrace {
namespace {

// CUDA queues about this many launches, so older groups have finished.
constexpr size_t kQueuedGroups = 1024;
// NCCL's default buffer. A send that fits may end before its receive begins.
constexpr int64_t kBufferedSendBytes = 4 << 20;
constexpr uint64_t kNeverAwaited = std::numeric_limits<uint64_t>::max();
constexpr uint32_t kNoSeries = std::numeric_limits<uint32_t>::max();

void UpdateAllReached(WaitGraph::Series& series) {
  series.all_reached = std::ranges::min(series.participants, {}, &WaitGraph::Participant::reached).reached;
  series.slowest_participants =
      std::ranges::count(series.participants, series.all_reached, &WaitGraph::Participant::reached);
}

}  // namespace

WaitGraph::WaitGraph(std::span<const pb::ProcessSnapshot* const> processes) : missing_calls_(processes.size()) {
  std::vector<std::map<uint32_t, Membership>> memberships(processes.size());
  std::map<std::pair<uint64_t, CommRank>, int> by_comm_rank;
  for (size_t node = 0; node < processes.size(); ++node) {
    nodes_.push_back({.process = processes[node], .pattern = CallPattern(processes[node]->ledger())});
    for (const pb::Communicator& each : processes[node]->communicators()) {
      std::vector<int>& members = members_[each.hash()];
      memberships[node][each.id()] = {static_cast<uint32_t>(members.size()), &each};
      members.push_back(node);
      by_comm_rank[{each.hash(), CommRank{each.rank()}}] = node;
    }
  }
  std::map<SeriesKey, uint32_t> known;
  for (size_t node = 0; node < nodes_.size(); ++node) AddLedger(node, memberships[node], known);
  for (const auto& [key, index] : known) {
    const auto& [hash, function, sender, receiver] = key;
    Series& series = series_[index];
    for (size_t i = 0; i < series.participants.size(); ++i) {
      Participant& participant = series.participants[i];
      if (function != pb::FUNCTION_SEND) {
        participant.node = members_[hash][i];
      } else if (const auto found = by_comm_rank.find({hash, i == 0 ? sender : receiver});
                 found != by_comm_rank.end()) {
        participant.node = found->second;
      }
      if (participant.node < 0 || (participant.count == 0 && nodes_[participant.node].process->ledger().partial())) {
        participant = {-1, 0, kNeverAwaited};
      }
    }
    UpdateAllReached(series);
  }
  FindSizeMismatches();
  for (const Node& node : nodes_) EnterGroup(node);
  for (size_t round = 0, broken = 1; broken > 0; ++round) {
    ReplayUntilBlocked();
    FindCycles();
    broken = 0;
    for (const std::vector<int>& cycle : cycles_) broken += round < kQueuedGroups && BreakFalseCycle(cycle);
  }
  FindMissingCalls();
}

void WaitGraph::AddLedger(int node, const std::map<uint32_t, Membership>& memberships,
                          std::map<SeriesKey, uint32_t>& known) {
  Node& own = nodes_[node];
  const pb::LedgerSnapshot& ledger = own.process->ledger();
  std::vector<Call> latest;  // By channel, the call after the one being read. The history is read backwards.
  for (const pb::LedgerSnapshot::Channel& channel : ledger.channels()) {
    Call& call = latest.emplace_back(Call{.series = kNoSeries, .sequence = channel.count()});
    const auto membership = memberships.find(channel.communicator());
    if (membership == memberships.end()) continue;
    const pb::Communicator& communicator = *membership->second.communicator;
    const bool transfers = IsPointToPoint(channel.function());
    SeriesKey key{communicator.hash(), channel.function(), kNoCommRank, kNoCommRank};
    call.participant = membership->second.participant;
    if (transfers) {
      call.participant = channel.function() == pb::FUNCTION_RECV;
      key = {communicator.hash(), pb::FUNCTION_SEND, CommRank{communicator.rank()}, CommRank{channel.peer()}};
      if (call.participant == 1) std::swap(std::get<2>(key), std::get<3>(key));
    }
    call.series = known.try_emplace(key, series_.size()).first->second;
    if (call.series == series_.size()) {
      const size_t participants = transfers ? 2 : members_[communicator.hash()].size();
      series_.push_back({communicator.hash(), std::get<1>(key), std::vector<Participant>(participants)});
    }
    series_[call.series].participants[call.participant] = {node, channel.count(), channel.count()};
  }
  size_t groups = 0;
  for (size_t position = ledger.history_size(); position-- > 0 && groups < kQueuedGroups;) {
    const pb::LedgerSnapshot::Kind& kind = ledger.kinds(ledger.history(position) / 2);
    Call& call = latest[kind.channel()];
    if (call.series == kNoSeries || call.sequence == 0) break;
    --call.sequence;
    call.bytes = kind.has_bytes() ? static_cast<int64_t>(kind.bytes()) : -1;
    call.position = position;
    call.grouped_with_previous = ledger.history(position) % 2 == 1;
    groups += !call.grouped_with_previous;
    own.calls.push_back(call);
    series_[call.series].participants[call.participant].reached = call.sequence;
    if ((own.pattern.skipped() == 0 && !own.pattern.swapped()) || position != own.pattern.deviation()) continue;
    const pb::LedgerSnapshot::Kind& expected = ledger.kinds(ledger.history(own.pattern.expected()) / 2);
    if (latest[expected.channel()].series == kNoSeries) continue;
    own.expected = latest[expected.channel()];
    own.expected->bytes = expected.has_bytes() ? static_cast<int64_t>(expected.bytes()) : -1;
  }
  std::ranges::reverse(own.calls);
}

void WaitGraph::FindSizeMismatches() {
  absl::flat_hash_map<std::pair<uint32_t, uint64_t>, int64_t> sizes;
  for (const Node& node : nodes_) {
    for (const Call& call : node.calls) {
      if (call.bytes < 0 || series_[call.series].function == pb::FUNCTION_SEND) continue;
      const auto first = sizes.try_emplace({call.series, call.sequence}, call.bytes).first;
      if (first->second != call.bytes) size_mismatches_.insert(first->first);
    }
  }
}

size_t WaitGraph::GroupEnd(const Node& node) const {
  size_t end = std::min(node.next + 1, node.calls.size());
  while (end < node.calls.size() && node.calls[end].grouped_with_previous) ++end;
  return end;
}

void WaitGraph::EnterGroup(const Node& node) {
  for (size_t i = node.next, end = GroupEnd(node); i < end; ++i) {
    const Call& call = node.calls[i];
    Series& series = series_[call.series];
    uint64_t& reached = series.participants[call.participant].reached;
    if (reached > call.sequence) continue;
    if (std::exchange(reached, call.sequence + 1) == series.all_reached && --series.slowest_participants == 0)
      UpdateAllReached(series);
  }
}

void WaitGraph::CompleteGroup(Node& node) {
  node.next = GroupEnd(node);
  EnterGroup(node);
}

bool WaitGraph::CanComplete(const Call& call) const {
  const Series& series = series_[call.series];
  if (series.all_reached > call.sequence) return !size_mismatches_.contains({call.series, call.sequence});
  return series.function == pb::FUNCTION_SEND && call.participant == 0 && call.bytes >= 0 &&
         call.bytes <= kBufferedSendBytes;
}

void WaitGraph::ReplayUntilBlocked() {
  const auto completes = [&](const Call& call) { return CanComplete(call); };
  for (bool moved = true; std::exchange(moved, false);) {
    for (Node& node : nodes_) {
      const auto begin = node.calls.begin();
      for (; node.blocked() && std::all_of(begin + node.next, begin + GroupEnd(node), completes); moved = true)
        CompleteGroup(node);
    }
  }
}

const WaitGraph::Call& WaitGraph::BlockingCall(int node) const {
  const Node& own = nodes_[node];
  for (size_t i = own.next, end = GroupEnd(own); i < end; ++i) {
    if (!CanComplete(own.calls[i])) return own.calls[i];
  }
  return own.calls[own.next];
}

// A depth-first search. All nodes blocked in one operation share its cursor, so that a wide collective is walked once.
void WaitGraph::FindCycles() {
  enum Mark : uint8_t { kNew, kOnPath, kDone };
  cycles_.clear();
  std::vector<Mark> marks(nodes_.size());
  absl::flat_hash_map<std::pair<uint32_t, uint64_t>, size_t> cursors;
  const auto next_awaited = [&](const Node& node) {
    for (size_t i = node.next, end = GroupEnd(node); i < end; ++i) {
      const Call& call = node.calls[i];
      if (CanComplete(call)) continue;
      const std::vector<Participant>& participants = series_[call.series].participants;
      for (size_t& participant = cursors[{call.series, call.sequence}]; participant < participants.size();
           ++participant) {
        if (participants[participant].reached <= call.sequence && marks[participants[participant].node] != kDone)
          return participants[participant].node;
      }
    }
    return -1;
  };
  for (size_t start = 0; start < nodes_.size(); ++start) {
    if (marks[start] != kNew) continue;
    for (std::vector<int> path = {static_cast<int>(start)}; !path.empty();) {
      marks[path.back()] = kOnPath;
      const int awaited = next_awaited(nodes_[path.back()]);
      if (awaited >= 0 && marks[awaited] == kNew) {
        path.push_back(awaited);
        continue;
      }
      const auto first = awaited < 0 ? path.end() - 1 : std::ranges::find(path, awaited);
      if (awaited >= 0) cycles_.emplace_back(first, path.end());
      for (auto each = first; each != path.end(); ++each) marks[*each] = kDone;
      path.erase(first, path.end());
    }
  }
}

// Operations on different streams can overtake each other, which the replay does not allow. So a cycle that occurs in
// every step is no deadlock, and one of its nodes is made to complete its group.
bool WaitGraph::BreakFalseCycle(const std::vector<int>& cycle) {
  const auto follows_pattern = [&](int node) { return nodes_[node].pattern.FollowedAt(BlockingCall(node).position); };
  if (!std::ranges::all_of(cycle, follows_pattern)) return false;
  auto chosen = std::ranges::find_if(cycle, [&](int node) {
    const Call& blocking = BlockingCall(node);
    const auto has_it = [&](const Participant& participant) {
      return participant.node < 0 || participant.count > blocking.sequence;
    };
    return std::ranges::all_of(series_[blocking.series].participants, has_it);
  });
  if (chosen == cycle.end()) {
    chosen = std::ranges::find_if(cycle, [&](int node) {
      return series_[BlockingCall(node).series].function == pb::FUNCTION_SEND && BlockingCall(node).participant == 0;
    });
  }
  if (chosen != cycle.end()) CompleteGroup(nodes_[*chosen]);
  return chosen != cycle.end();
}

void WaitGraph::FindMissingCalls() {
  const auto mark_missing = [&](const Call& call) {
    const std::vector<Participant>& participants = series_[call.series].participants;
    for (uint32_t i = 0; i < participants.size(); ++i) {
      if (participants[i].node < 0 || participants[i].count > call.sequence || missing_calls_[participants[i].node])
        continue;
      const int64_t bytes = participants[i].count == call.sequence ? call.bytes : -1;
      missing_calls_[participants[i].node] =
          Call{.series = call.series, .participant = i, .sequence = participants[i].count, .bytes = bytes};
    }
  };
  std::set<std::pair<uint32_t, uint64_t>> seen;
  for (const Node& node : nodes_) {
    for (size_t i = node.next, end = GroupEnd(node); i < end; ++i) {
      if (seen.emplace(node.calls[i].series, node.calls[i].sequence).second) mark_missing(node.calls[i]);
    }
  }
  for (uint32_t series = 0; series < series_.size(); ++series) {
    const uint64_t most = std::ranges::max(series_[series].participants, {}, &Participant::count).count;
    if (most > 0) mark_missing({.series = series, .sequence = most - 1});
  }
}

bool WaitGraph::HasUnreceivedSend(int node) const {
  return std::ranges::any_of(nodes_[node].calls, [&](const Call& call) {
    const Series& series = series_[call.series];
    return series.function == pb::FUNCTION_SEND && call.participant == 0 &&
           series.participants[1].reached <= call.sequence;
  });
}

}  // namespace ndtrace
