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
constexpr uint64_t kHoldsNobodyUp = std::numeric_limits<uint64_t>::max();
constexpr uint32_t kNoLine = std::numeric_limits<uint32_t>::max();

void CountLastSeats(WaitGraph::Line& line) {
  line.all_reached = std::ranges::min(line.seats, {}, &WaitGraph::Seat::reached).reached;
  line.last_seats = std::ranges::count(line.seats, line.all_reached, &WaitGraph::Seat::reached);
}

}  // namespace

WaitGraph::WaitGraph(std::span<const pb::ProcessSnapshot* const> processes) : owed_(processes.size()) {
  std::vector<std::map<uint32_t, Place>> places(processes.size());
  std::map<std::pair<uint64_t, int>, int> by_place;
  for (size_t node = 0; node < processes.size(); ++node) {
    nodes_.push_back({.process = processes[node], .routine = Routine(processes[node]->ledger())});
    for (const pb::Communicator& each : processes[node]->communicators()) {
      std::vector<int>& members = members_[each.hash()];
      places[node][each.id()] = {static_cast<uint32_t>(members.size()), &each};
      members.push_back(node);
      by_place[{each.hash(), each.rank()}] = node;
    }
  }
  std::map<LineKey, uint32_t> known;
  for (size_t node = 0; node < nodes_.size(); ++node) AddLedger(node, places[node], known);
  for (const auto& [key, index] : known) {
    const auto& [hash, function, sender, receiver] = key;
    Line& line = lines_[index];
    for (size_t i = 0; i < line.seats.size(); ++i) {
      Seat& seat = line.seats[i];
      if (function != pb::FUNCTION_SEND) {
        seat.node = members_[hash][i];
      } else if (const auto found = by_place.find({hash, i == 0 ? sender : receiver}); found != by_place.end()) {
        seat.node = found->second;
      }
      if (seat.node < 0 || (seat.count == 0 && nodes_[seat.node].process->ledger().partial())) {
        seat = {-1, 0, kHoldsNobodyUp};
      }
    }
    CountLastSeats(line);
  }
  FindConflicts();
  for (const Node& node : nodes_) Reach(node);
  for (size_t round = 0, released = 1; released > 0; ++round) {
    Advance();
    FindCycles();
    released = 0;
    for (const std::vector<int>& cycle : cycles_) released += round < kQueuedGroups && Release(cycle);
  }
  FindDebts();
}

void WaitGraph::AddLedger(int node, const std::map<uint32_t, Place>& places, std::map<LineKey, uint32_t>& known) {
  Node& own = nodes_[node];
  const pb::LedgerSnapshot& ledger = own.process->ledger();
  std::vector<Entry> latest;  // By channel, one past the operation that is looked at.
  for (const pb::LedgerSnapshot::Channel& channel : ledger.channels()) {
    Entry& entry = latest.emplace_back(Entry{.line = kNoLine, .sequence = channel.count()});
    const auto place = places.find(channel.communicator());
    if (place == places.end()) continue;
    const pb::Communicator& communicator = *place->second.communicator;
    const bool transfers = IsPointToPoint(channel.function());
    LineKey key{communicator.hash(), channel.function(), -1, -1};
    entry.seat = place->second.seat;
    if (transfers) {
      entry.seat = channel.function() == pb::FUNCTION_RECV;
      key = {communicator.hash(), pb::FUNCTION_SEND, communicator.rank(), channel.peer()};
      if (entry.seat == 1) std::swap(std::get<2>(key), std::get<3>(key));
    }
    entry.line = known.try_emplace(key, lines_.size()).first->second;
    if (entry.line == lines_.size()) {
      const size_t seats = transfers ? 2 : members_[communicator.hash()].size();
      lines_.push_back({communicator.hash(), std::get<1>(key), std::vector<Seat>(seats)});
    }
    lines_[entry.line].seats[entry.seat] = {node, channel.count(), channel.count()};
  }
  size_t groups = 0;
  for (size_t position = ledger.history_size(); position-- > 0 && groups < kQueuedGroups;) {
    const pb::LedgerSnapshot::Kind& kind = ledger.kinds(ledger.history(position) / 2);
    Entry& entry = latest[kind.channel()];
    if (entry.line == kNoLine || entry.sequence == 0) break;
    --entry.sequence;
    entry.bytes = kind.has_bytes() ? static_cast<int64_t>(kind.bytes()) : -1;
    entry.position = position;
    entry.joins = ledger.history(position) % 2 == 1;
    groups += !entry.joins;
    own.entries.push_back(entry);
    lines_[entry.line].seats[entry.seat].reached = entry.sequence;
    if ((own.routine.skipped() == 0 && !own.routine.swapped()) || position != own.routine.departure()) continue;
    const pb::LedgerSnapshot::Kind& due = ledger.kinds(ledger.history(own.routine.due()) / 2);
    if (latest[due.channel()].line == kNoLine) continue;
    own.due = latest[due.channel()];
    own.due->bytes = due.has_bytes() ? static_cast<int64_t>(due.bytes()) : -1;
  }
  std::ranges::reverse(own.entries);
}

void WaitGraph::FindConflicts() {
  absl::flat_hash_map<std::pair<uint32_t, uint64_t>, int64_t> sizes;
  for (const Node& node : nodes_) {
    for (const Entry& entry : node.entries) {
      if (entry.bytes < 0 || lines_[entry.line].function == pb::FUNCTION_SEND) continue;
      const auto first = sizes.try_emplace({entry.line, entry.sequence}, entry.bytes).first;
      if (first->second != entry.bytes) conflicts_.insert(first->first);
    }
  }
}

size_t WaitGraph::GroupEnd(const Node& node) const {
  size_t end = std::min(node.next + 1, node.entries.size());
  while (end < node.entries.size() && node.entries[end].joins) ++end;
  return end;
}

void WaitGraph::Reach(const Node& node) {
  for (size_t i = node.next, end = GroupEnd(node); i < end; ++i) {
    const Entry& entry = node.entries[i];
    Line& line = lines_[entry.line];
    uint64_t& reached = line.seats[entry.seat].reached;
    if (reached > entry.sequence) continue;
    if (std::exchange(reached, entry.sequence + 1) == line.all_reached && --line.last_seats == 0) CountLastSeats(line);
  }
}

void WaitGraph::Pass(Node& node) {
  node.next = GroupEnd(node);
  Reach(node);
}

bool WaitGraph::CanPass(const Entry& entry) const {
  const Line& line = lines_[entry.line];
  if (line.all_reached > entry.sequence) return !conflicts_.contains({entry.line, entry.sequence});
  return line.function == pb::FUNCTION_SEND && entry.seat == 0 && entry.bytes >= 0 && entry.bytes <= kBufferedSendBytes;
}

void WaitGraph::Advance() {
  const auto passes = [&](const Entry& entry) { return CanPass(entry); };
  for (bool moved = true; std::exchange(moved, false);) {
    for (Node& node : nodes_) {
      const auto begin = node.entries.begin();
      for (; node.blocked() && std::all_of(begin + node.next, begin + GroupEnd(node), passes); moved = true) Pass(node);
    }
  }
}

const WaitGraph::Entry& WaitGraph::Head(int node) const {
  const Node& own = nodes_[node];
  for (size_t i = own.next, end = GroupEnd(own); i < end; ++i) {
    if (!CanPass(own.entries[i])) return own.entries[i];
  }
  return own.entries[own.next];
}

// A depth-first search. All who stay at one operation share its cursor, so that a wide collective is walked once.
void WaitGraph::FindCycles() {
  enum Mark : uint8_t { kNew, kOnPath, kDone };
  cycles_.clear();
  std::vector<Mark> marks(nodes_.size());
  absl::flat_hash_map<std::pair<uint32_t, uint64_t>, size_t> cursors;
  const auto next_awaited = [&](const Node& node) {
    for (size_t i = node.next, end = GroupEnd(node); i < end; ++i) {
      const Entry& entry = node.entries[i];
      if (CanPass(entry)) continue;
      const std::vector<Seat>& seats = lines_[entry.line].seats;
      for (size_t& seat = cursors[{entry.line, entry.sequence}]; seat < seats.size(); ++seat) {
        if (seats[seat].reached <= entry.sequence && marks[seats[seat].node] != kDone) return seats[seat].node;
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

// Operations on different streams can overtake each other, which the replay does not allow. So a cycle that every step
// has had is none, and one of its nodes is let through.
bool WaitGraph::Release(const std::vector<int>& cycle) {
  const auto keeps_routine = [&](int node) { return nodes_[node].routine.Keeps(Head(node).position); };
  if (!std::ranges::all_of(cycle, keeps_routine)) return false;
  auto chosen = std::ranges::find_if(cycle, [&](int node) {
    const Entry& head = Head(node);
    const auto has_it = [&](const Seat& seat) { return seat.node < 0 || seat.count > head.sequence; };
    return std::ranges::all_of(lines_[head.line].seats, has_it);
  });
  if (chosen == cycle.end()) {
    chosen = std::ranges::find_if(
        cycle, [&](int node) { return lines_[Head(node).line].function == pb::FUNCTION_SEND && Head(node).seat == 0; });
  }
  if (chosen != cycle.end()) Pass(nodes_[*chosen]);
  return chosen != cycle.end();
}

void WaitGraph::FindDebts() {
  const auto charge = [&](const Entry& entry) {
    const std::vector<Seat>& seats = lines_[entry.line].seats;
    for (uint32_t i = 0; i < seats.size(); ++i) {
      if (seats[i].node < 0 || seats[i].count > entry.sequence || owed_[seats[i].node]) continue;
      const int64_t bytes = seats[i].count == entry.sequence ? entry.bytes : -1;
      owed_[seats[i].node] = Entry{.line = entry.line, .seat = i, .sequence = seats[i].count, .bytes = bytes};
    }
  };
  std::set<std::pair<uint32_t, uint64_t>> charged;
  for (const Node& node : nodes_) {
    for (size_t i = node.next, end = GroupEnd(node); i < end; ++i) {
      if (charged.emplace(node.entries[i].line, node.entries[i].sequence).second) charge(node.entries[i]);
    }
  }
  for (uint32_t line = 0; line < lines_.size(); ++line) {
    const uint64_t most = std::ranges::max(lines_[line].seats, {}, &Seat::count).count;
    if (most > 0) charge({.line = line, .sequence = most - 1});
  }
}

bool WaitGraph::HasUnreceivedSend(int node) const {
  return std::ranges::any_of(nodes_[node].entries, [&](const Entry& entry) {
    const Line& line = lines_[entry.line];
    return line.function == pb::FUNCTION_SEND && entry.seat == 0 && line.seats[1].reached <= entry.sequence;
  });
}

}  // namespace ndtrace
