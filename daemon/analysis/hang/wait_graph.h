#pragma once

// Who waits for whom. The ledgers say what each host enqueued, which may be far ahead of its GPU. So they are replayed
// together: a process passes an operation once all who take part have come to it, and stays at the first that it cannot
// pass. Members without a ledger hold nobody up.

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <vector>

#include "daemon/analysis/hang/call_pattern.h"
#include "proto/snapshot.pb.h"

namespace ndtrace {

class WaitGraph {
 public:
  struct Seat {
    int node = -1;         // -1 if it has no ledger.
    uint64_t count = 0;    // Operations that it has enqueued,
    uint64_t reached = 0;  // and come to.
  };
  // Operations that pair up by number: a communicator's collectives of one function, or one pair's transfers.
  struct Line {
    uint64_t hash = 0;
    uint32_t function = 0;  // FUNCTION_SEND for transfers, whose seats are the sender's and the receiver's.
    std::vector<Seat> seats;
    uint64_t all_reached = 0;  // The least `reached`,
    size_t last_seats = 0;     // and how many seats have it.
  };
  struct Entry {
    uint32_t line = 0;
    uint32_t seat = 0;
    uint64_t sequence = 0;
    int64_t bytes = -1;  // -1 if unknown.
    uint32_t position = 0;
    bool joins = false;
  };
  struct Node {
    const pb::ProcessSnapshot* process = nullptr;
    Routine routine;
    std::vector<Entry> entries;  // Those that may be unfinished.
    size_t next = 0;             // The first of the group that it stays at.
    std::optional<Entry> due;    // What its routine had where it left something out or put it off.

    bool blocked() const { return next < entries.size(); }
  };

  // The ledgers' indices must be in range, and the processes must outlive the graph.
  explicit WaitGraph(std::span<const pb::ProcessSnapshot* const> processes);

  const std::vector<Node>& nodes() const { return nodes_; }
  const std::vector<Line>& lines() const { return lines_; }
  const std::vector<int>& members(uint64_t hash) const { return members_.at(hash); }
  // Nodes that each wait for the next, and the last for the first. No node is in two.
  const std::vector<std::vector<int>>& cycles() const { return cycles_; }

  // What a blocked node stays at.
  const Entry& Head(int node) const;
  // An operation that another node has enqueued and this one has not; if possible, one that holds that node up.
  const std::optional<Entry>& Owed(int node) const { return owed_[node]; }
  // Whether it passed a send that nobody has received, and so may be waiting there after all.
  bool HasUnreceivedSend(int node) const;

 private:
  using LineKey = std::tuple<uint64_t, uint32_t, int, int>;
  struct Place {
    uint32_t seat;
    const pb::Communicator* communicator;
  };

  void AddLedger(int node, const std::map<uint32_t, Place>& places, std::map<LineKey, uint32_t>& known);
  void FindConflicts();
  void Reach(const Node& node);
  void Pass(Node& node);
  bool CanPass(const Entry& entry) const;
  size_t GroupEnd(const Node& node) const;
  void Advance();
  void FindCycles();
  bool Release(const std::vector<int>& cycle);
  void FindDebts();

  std::vector<Node> nodes_;
  std::vector<Line> lines_;
  std::map<uint64_t, std::vector<int>> members_;
  std::set<std::pair<uint32_t, uint64_t>> conflicts_;  // Collectives whose members give different sizes.
  std::vector<std::vector<int>> cycles_;
  std::vector<std::optional<Entry>> owed_;
};

}  // namespace ndtrace
