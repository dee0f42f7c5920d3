#pragma once

// Works out which ranks wait for which. The ledgers say what each host enqueued, which may be far ahead of its GPU. So
// they are replayed together: a process completes a call once all participants have reached it, and blocks at the first
// that it cannot complete. Participants without a ledger block nobody.
//
// A node is one rank. A group is the calls between one ncclGroupStart and its ncclGroupEnd, or a single call.

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <vector>

#include "base/ranks.h"
#include "daemon/analysis/hang/call_pattern.h"
#include "proto/snapshot.pb.h"

namespace ndtrace {

class WaitGraph {
 public:
  struct Participant {
    int node = -1;         // -1 if it has no ledger.
    uint64_t count = 0;    // How many of the series' calls it has enqueued,
    uint64_t reached = 0;  // and how many it has reached in the replay.
  };
  // Calls that match across ranks by sequence number: a communicator's collectives of one function, or the sends and
  // receives from one rank to another.
  struct Series {
    uint64_t hash = 0;
    uint32_t function = 0;  // FUNCTION_SEND for sends and receives, where participant 0 sends and 1 receives.
    std::vector<Participant> participants;
    uint64_t all_reached = 0;         // The least `reached`,
    size_t slowest_participants = 0;  // and how many participants have it.
  };
  struct Call {
    uint32_t series = 0;
    uint32_t participant = 0;
    uint64_t sequence = 0;
    int64_t bytes = -1;     // -1 if unknown.
    uint32_t position = 0;  // In the ledger's history.
    bool grouped_with_previous = false;
  };
  struct Node {
    const pb::ProcessSnapshot* process = nullptr;
    CallPattern pattern;
    std::vector<Call> calls;       // Those that may be unfinished.
    size_t next = 0;               // The first call of the group that it is blocked in.
    std::optional<Call> expected;  // The call that it skipped or postponed, going by its pattern.

    bool blocked() const { return next < calls.size(); }
  };

  // The ledgers' indices must be in range, and the processes must outlive the graph.
  explicit WaitGraph(std::span<const pb::ProcessSnapshot* const> processes);

  const std::vector<Node>& nodes() const { return nodes_; }
  const std::vector<Series>& all_series() const { return series_; }
  const std::vector<int>& members(uint64_t hash) const { return members_.at(hash); }
  // Nodes that each wait for the next, and the last for the first. No node is in two.
  const std::vector<std::vector<int>>& cycles() const { return cycles_; }

  // The node must be blocked.
  const Call& BlockingCall(int node) const;
  // A call that another node has enqueued and this one has not; if possible, one that blocks that node.
  const std::optional<Call>& MissingCall(int node) const { return missing_calls_[node]; }
  // Whether the replay completed a send of the node's that nobody has received. It may be blocked there after all.
  bool HasUnreceivedSend(int node) const;

 private:
  // The communicator's hash, the function, the sender and the receiver.
  using SeriesKey = std::tuple<uint64_t, uint32_t, CommRank, CommRank>;
  struct Membership {
    uint32_t participant;
    const pb::Communicator* communicator;
  };

  void AddLedger(int node, const std::map<uint32_t, Membership>& memberships, std::map<SeriesKey, uint32_t>& known);
  void FindSizeMismatches();
  void EnterGroup(const Node& node);
  void CompleteGroup(Node& node);
  bool CanComplete(const Call& call) const;
  size_t GroupEnd(const Node& node) const;
  void ReplayUntilBlocked();
  void FindCycles();
  bool BreakFalseCycle(const std::vector<int>& cycle);
  void FindMissingCalls();

  std::vector<Node> nodes_;
  std::vector<Series> series_;
  std::map<uint64_t, std::vector<int>> members_;
  std::set<std::pair<uint32_t, uint64_t>> size_mismatches_;  // Collectives whose members give different sizes.
  std::vector<std::vector<int>> cycles_;
  std::vector<std::optional<Call>> missing_calls_;
};

}  // namespace ndtrace
