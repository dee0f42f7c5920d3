#include "daemon/analysis/hang/diagnosis.h"

#include <algorithm>
#include <functional>
#include <map>
#include <set>

#include "absl/strings/str_cat.h"
#include "base/text.h"
#include "daemon/analysis/hang/wait_graph.h"
#include "daemon/timeline/ranks.h"
#include "proto/records.h"

namespace ndtrace {
namespace {

std::string NameOperation(const HangOperation& operation) {
  std::string text = absl::StrCat(operation.function, " #", operation.sequence);
  if (operation.bytes) absl::StrAppend(&text, " (", FormatBytes(*operation.bytes), ")");
  if (!operation.peer) return absl::StrCat(text, " among ", NameRanks(operation.group));
  return absl::StrCat(text, operation.function == "Send" ? " to" : " from", " rank ", *operation.peer);
}

// Goes from the firmest evidence to the weakest. A rank becomes a root only if no firmer finding could explain it.
class HangInquiry {
 public:
  HangInquiry(const HangRoster& roster, Hang& hang)
      : roster_(roster), hang_(hang), graph_(roster.processes), blamed_(roster.size()) {}

  void Run(const std::vector<int>& first_ended, bool ended_early) {
    FindSuspended();
    if (ended_early) FindEnded(first_ended);
    if (!ended_early || !Those([&](int node) { return !roster_.Ended(node); }).empty()) {
      FindStuckKernels();
      const size_t halted = hang_.findings.size();
      FindSkips();
      if (hang_.findings.size() == halted) FindDisputes();
      if (hang_.findings.size() == halted) FindCycle();
      FindExchanges();
      const auto is_firm = [](const HangFinding& finding) { return finding.candidates.empty(); };
      FindAbsentees(first_ended, halted > 0 || !std::ranges::all_of(hang_.findings, is_firm));
    }
    if (hang_.findings.empty() && !ended_early) FindEnded(first_ended);
    if (hang_.findings.empty()) FindUnfinished();
    if (hang_.findings.empty()) return;
    std::set<int> candidates(doubtful_.begin(), doubtful_.end());
    for (const HangFinding& each : hang_.findings) candidates.insert(each.candidates.begin(), each.candidates.end());
    hang_.victims =
        RanksOf(Those([&](int node) { return !blamed_[node] && !candidates.contains(roster_.ranks[node]); }));
  }

 private:
  using Entry = WaitGraph::Entry;
  using Gpu = pb::GpuSnapshot;
  using Process = pb::ProcessSnapshot;
  using Nodes = std::vector<int>;

  const Process& ProcessOf(int node) const { return *roster_.processes[node]; }
  Gpu::State GpuOf(int node) const { return ProcessOf(node).device().state(); }
  const WaitGraph::Node& NodeAt(int node) const { return graph_.nodes()[node]; }
  const WaitGraph::Line& LineOf(const Entry& entry) const { return graph_.lines()[entry.line]; }

  Nodes Those(const std::function<bool(int)>& chosen) const {
    Nodes nodes;
    for (int node = 0; node < roster_.size(); ++node) {
      if (chosen(node)) nodes.push_back(node);
    }
    return nodes;
  }

  std::vector<int> RanksOf(const Nodes& nodes) const {
    std::set<int> ranks;
    for (const int node : nodes) ranks.insert(roster_.ranks[node]);
    return {ranks.begin(), ranks.end()};
  }
  std::string Name(const Nodes& nodes) const { return NameRanks(RanksOf(nodes)); }

  HangOperation Describe(const Entry& entry) const {
    const WaitGraph::Line& line = LineOf(entry);
    const bool transfers = line.function == pb::FUNCTION_SEND;
    HangOperation operation{std::string(NameAt(kFunctions, line.function + (transfers ? entry.seat : 0))), line.hash,
                            entry.sequence};
    if (operation.function.empty()) operation.function = "operation";
    if (entry.bytes >= 0) operation.bytes = entry.bytes;
    if (transfers && line.seats[1 - entry.seat].node >= 0)
      operation.peer = roster_.ranks[line.seats[1 - entry.seat].node];
    operation.group = RanksOf(graph_.members(line.hash));
    return operation;
  }
  std::string Name(const Entry& entry) const { return NameOperation(Describe(entry)); }

  void Blame(int node, const char* cause, const std::string& what, const std::optional<Entry>& entry) {
    if (blamed_[node]) return;
    blamed_[node] = true;
    const Process& process = ProcessOf(node);
    HangRoot root{roster_.ranks[node], roster_.hosts[node]->host(), process.gpu(), process.pid()};
    if (entry) root.operation = Describe(*entry);
    if (GpuOf(node) == Gpu::STUCK) root.kernel = Demangle(process.device().kernel());
    const std::string summary = absl::StrCat("Rank ", root.rank, " (host ", root.host, ", pid ", root.pid,
                                             root.gpu.empty() ? "" : ", ", root.gpu, ") ", what, ".");
    hang_.findings.push_back({cause, {root.rank}, {}, summary, {root}});
  }

  void Suspect(const Nodes& nodes, const char* cause, const std::string& what) {
    hang_.findings.push_back({cause, {}, RanksOf(nodes), absl::StrCat(what, ". Candidates: ", Name(nodes), ".")});
  }

  // For a rank that can do nothing more.
  void BlameHalted(int node, const char* cause, std::string what) {
    std::optional<Entry> entry = graph_.Owed(node);
    if (entry) {
      absl::StrAppend(&what, "; its ledger lacks ", Name(*entry));
    } else if (!NodeAt(node).entries.empty()) {
      entry = NodeAt(node).entries.back();
      absl::StrAppend(&what, "; it last enqueued ", Name(*entry));
    }
    Blame(node, cause, what, entry);
  }

  void BlameEnded(int node) {
    const bool dead = ProcessOf(node).state() == Process::DEAD;
    BlameHalted(node, dead ? "dead" : "exited",
                absl::StrCat(dead ? "died " : "exited ", FormatDuration(ProcessOf(node).gone_ns()), " ago"));
  }

  void FindSuspended() {
    for (int node = 0; node < roster_.size(); ++node) {
      const std::string silence = FormatDuration(ProcessOf(node).silent_ns());
      if (ProcessOf(node).state() == Process::SUSPENDED) {
        BlameHalted(node, "stopped", "has been stopped by a signal or a debugger for " + silence);
      } else if (ProcessOf(node).state() == Process::SILENT) {
        BlameHalted(node, "stopped", "has sent no heartbeat for " + silence + ", so it is stopped or frozen");
      }
    }
  }

  void FindEnded(Nodes first) {
    const Nodes ended = Those([&](int node) { return roster_.Ended(node); });
    // The job was cancelled, or came to its end.
    if (first.size() == roster_.ranks.size() + roster_.missing_ranks.size()) return;
    const bool alone = first.size() == 1;
    std::set<const pb::HostSnapshot*> surviving;
    for (const int node : Those([&](int each) { return !roster_.Ended(each); })) surviving.insert(roster_.hosts[node]);
    // A launcher that ends some of its ranks ends them all.
    const bool spontaneous = first.size() == ended.size() && std::ranges::all_of(first, [&](int node) {
                               return surviving.contains(roster_.hosts[node]);
                             });
    const auto finished = [&](int node) { return ProcessOf(node).state() == Process::EXITED && !graph_.Owed(node); };
    if (std::ranges::all_of(first, finished)) return;
    if (alone || spontaneous) {
      for (const int node : first) BlameEnded(node);
    } else {
      Suspect(first, "dead", "Several ranks ended first, too close together to tell which one began it");
    }
    Nodes later;
    std::ranges::set_difference(ended, first, std::back_inserter(later));
    if (later.empty()) return;
    hang_.warnings.push_back(absl::StrCat("Taken for victims, as they ended later: ", Name(later), "."));
  }

  void FindStuckKernels() {
    for (const int node : Those([&](int each) { return GpuOf(each) == Gpu::STUCK; })) {
      Blame(node, "stuck_kernel", "has its GPU stuck in the kernel " + Demangle(ProcessOf(node).device().kernel()),
            std::nullopt);
    }
  }

  // Whether the node enqueued that operation as a part of its routine.
  bool EnqueuedAsUsual(const WaitGraph::Seat& seat, const Entry& wanted) const {
    if (seat.node < 0) return false;
    const WaitGraph::Node& node = NodeAt(seat.node);
    return std::ranges::any_of(node.entries, [&](const Entry& entry) {
      return entry.line == wanted.line && entry.sequence == wanted.sequence && node.routine.Keeps(entry.position);
    });
  }

  void FindSkips() {
    for (int node = 0; node < roster_.size(); ++node) {
      const WaitGraph::Node& own = NodeAt(node);
      if (!own.due || own.routine.skipped() == 0 || !own.blocked()) continue;
      const uint32_t position = graph_.Head(node).position;
      if (position > own.routine.departure() && !own.routine.Left(position, /*steps=*/2)) continue;
      // A pipeline leaves transfers out whenever it drains. An all-to-all has one with itself.
      const WaitGraph::Line& line = LineOf(*own.due);
      if (line.function == pb::FUNCTION_SEND && own.routine.skipped() < 2 * graph_.members(line.hash).size()) continue;
      const std::vector<int>& members = graph_.members(line.hash);
      const auto went_on = [&](int member) {
        return NodeAt(member).blocked() && NodeAt(member).routine.Keeps(graph_.Head(member).position) &&
               LineOf(graph_.Head(member)).hash == line.hash;
      };
      const auto entered = [&](const WaitGraph::Seat& seat) {
        return seat.node != node && EnqueuedAsUsual(seat, *own.due);
      };
      if (line.function == pb::FUNCTION_SEND ? std::ranges::none_of(members, went_on)
                                             : std::ranges::none_of(line.seats, entered)) {
        continue;
      }
      Blame(node, "skipped",
            absl::StrCat("skipped ", Name(*own.due), ", which its earlier steps had there, and now waits in ",
                         Name(graph_.Head(node))),
            own.due);
    }
  }

  // The ring that an exchange would close may still be open, if another root holds some of its ranks up.
  void FindExchanges() {
    for (int node = 0; node < roster_.size(); ++node) {
      const WaitGraph::Node& own = NodeAt(node);
      if (!own.due || !own.routine.swapped() || !own.blocked()) continue;
      const auto entered = [&](const WaitGraph::Seat& seat) {
        return seat.node != node && EnqueuedAsUsual(seat, *own.due);
      };
      if (graph_.Head(node).position != own.routine.departure() ||
          std::ranges::none_of(LineOf(*own.due).seats, entered))
        continue;
      Blame(node, "other_operation",
            absl::StrCat("entered ", Name(graph_.Head(node)), " ahead of ", Name(*own.due),
                         ", unlike in its earlier steps"),
            graph_.Head(node));
    }
  }

  // Those that have left their routine, if all the others keep theirs.
  Nodes Deviants(const Nodes& nodes) const {
    Nodes deviants;
    for (const int node : nodes) {
      if (!NodeAt(node).routine.known()) return {};
      if (NodeAt(node).routine.Left(graph_.Head(node).position)) deviants.push_back(node);
    }
    return deviants.size() < nodes.size() ? deviants : Nodes();
  }

  // A communicator runs its collectives in order, so members that stay at different ones disagree.
  void FindDisputes() {
    std::map<uint64_t, std::map<std::pair<uint32_t, int64_t>, Nodes>> parties;
    for (int node = 0; node < roster_.size(); ++node) {
      if (!NodeAt(node).blocked()) continue;
      const Entry& head = graph_.Head(node);
      const bool grouped = head.joins || (&head != &NodeAt(node).entries.back() && (&head + 1)->joins);
      // Where a ledger begins after a gap, it may begin later than the others.
      const bool after_gap = NodeAt(node).next == 0 && ProcessOf(node).ledger().partial();
      if (LineOf(head).function == pb::FUNCTION_SEND || head.bytes < 0 || grouped || after_gap) continue;
      parties[LineOf(head).hash][{head.line, head.bytes}].push_back(node);
    }
    for (const auto& [hash, sides] : parties) {
      if (sides.size() > 1) Settle(sides);
    }
  }

  void Settle(const std::map<std::pair<uint32_t, int64_t>, Nodes>& sides) {
    Nodes all;
    const Nodes* right = &sides.begin()->second;
    for (const auto& [operation, nodes] : sides) {
      all.insert(all.end(), nodes.begin(), nodes.end());
      if (nodes.size() > right->size()) right = &nodes;
    }
    std::ranges::sort(all);
    const Nodes deviants = Deviants(all);
    bool decided = 2 * right->size() > all.size();
    for (const auto& [operation, nodes] : sides) {
      Nodes others;
      std::ranges::set_difference(all, nodes, std::back_inserter(others));
      if (others == deviants) right = &nodes, decided = true;
    }
    const Entry& proper = graph_.Head(right->front());
    const auto cause_of = [&](int node) {
      return graph_.Head(node).line == proper.line ? "other_size" : "other_operation";
    };
    Nodes wrong;
    std::ranges::set_difference(all, *right, std::back_inserter(wrong));
    const std::string contrast = absl::StrCat(" where ", Name(*right), " entered ", Name(proper));
    if (!decided) {
      const Nodes one = {wrong.front()};
      return Suspect(all, cause_of(one[0]),
                     absl::StrCat("Ranks disagree: ", Name(one), " entered ", Name(graph_.Head(one[0])), contrast));
    }
    for (const int node : wrong) {
      Blame(node, cause_of(node), absl::StrCat("entered ", Name(graph_.Head(node)), contrast), graph_.Head(node));
    }
  }

  void FindCycle() {
    constexpr size_t kLinksShown = 4;
    for (const Nodes& cycle : graph_.cycles()) {
      std::string links;
      for (size_t i = 0; i < std::min(cycle.size(), kLinksShown); ++i) {
        absl::StrAppend(&links, i == 0 ? "" : "; ", "rank ", roster_.ranks[cycle[i]], " waits for rank ",
                        roster_.ranks[cycle[(i + 1) % cycle.size()]], " in ", Name(graph_.Head(cycle[i])));
      }
      if (cycle.size() > kLinksShown) absl::StrAppend(&links, "; and ", cycle.size() - kLinksShown, " more");
      // What passes for a step may be a microbatch, which every rank leaves when it turns to other operations.
      const auto usual = [&](int node) { return NodeAt(node).routine.IsUsual(graph_.Head(node).position); };
      const Nodes deviants = Deviants(cycle);
      if (deviants.size() == 1 && std::ranges::all_of(cycle, usual)) {
        Blame(deviants[0], "cycle", "left the order of its earlier steps, which closed a cycle: " + links,
              graph_.Head(deviants[0]));
      } else if (hang_.findings.empty()) {
        Suspect(cycle, "cycle",
                "Ranks wait in a cycle, and their earlier steps do not tell which one is wrong: " + links);
      }
    }
  }

  // Whether all members of its last operation have enqueued nothing since. Any one's GPU may then hold the others up.
  bool EndsWithItsPeers(int node) const {
    if (NodeAt(node).entries.empty()) return false;
    const Entry& last = NodeAt(node).entries.back();
    const auto ends_there = [&](const WaitGraph::Seat& seat) {
      return seat.node >= 0 && !NodeAt(seat.node).entries.empty() && NodeAt(seat.node).entries.back().line == last.line;
    };
    return LineOf(last).seats.size() > 1 && std::ranges::all_of(LineOf(last).seats, ends_there);
  }

  bool HasDoubtfulLedger(int node) const {
    const Process& process = ProcessOf(node);
    // A daemon that was restarted during the hang has seen none of its operations.
    return process.ledger().graphs() || process.lost_operations() > 0 ||
           (process.ledger().channels().empty() && process.ledger().partial());
  }

  // Ranks that wait for nobody, and that others wait for. If `explained`, there is a root that may never run what it
  // has enqueued, so that others wait where the ledgers do not show it.
  void FindAbsentees(const Nodes& first_ended, bool explained) {
    Nodes idle = Those([&](int node) {
      const bool waits = GpuOf(node) == Gpu::COMMUNICATING || (GpuOf(node) != Gpu::IDLE && NodeAt(node).blocked());
      return !blamed_[node] && !waits && graph_.Owed(node);
    });
    const auto blame = [&](int node) {
      if (std::ranges::binary_search(first_ended, node)) return BlameEnded(node);
      const char* gpu = GpuOf(node) == Gpu::IDLE   ? ", and its GPU is idle"
                        : GpuOf(node) == Gpu::BUSY ? ", and its GPU is still working"
                                                   : "";
      Blame(node, "never_entered", absl::StrCat("never entered ", Name(*graph_.Owed(node)), gpu), graph_.Owed(node));
    };
    for (const int node : idle) {
      if (GpuOf(node) == Gpu::IDLE && ProcessOf(node).lost_operations() == 0) blame(node);
    }
    std::erase_if(idle, [&](int node) { return blamed_[node]; });
    const auto may_be_sending = [&](int node) { return graph_.HasUnreceivedSend(node); };
    if (!hang_.findings.empty() || !std::ranges::all_of(idle, may_be_sending)) std::erase_if(idle, may_be_sending);

    if (explained) {
      if (idle.empty()) return;
      doubtful_ = RanksOf(idle);
      hang_.warnings.push_back(
          absl::StrCat("The ledger shows no open operation on ", Name(idle),
                       ". Such a rank may wait for work that a root enqueued and never ran, or be a "
                       "second cause."));
    } else if (hang_.findings.empty() && !roster_.missing_ranks.empty()) {
      BlameUnknown(idle);
    } else if (std::ranges::any_of(idle, [&](int node) {
                 return HasDoubtfulLedger(node) || may_be_sending(node) || (idle.size() > 1 && EndsWithItsPeers(node));
               })) {
      Suspect(
          idle, "never_entered",
          absl::StrCat("Others wait for ranks that have enqueued nothing more, such as ", Name(Nodes{idle[0]}), " in ",
                       Name(*graph_.Owed(idle[0])), ". The ledgers cannot show whether those are waiting too"));
    } else if (!idle.empty()) {
      std::ranges::for_each(idle, blame);
      if (GpuOf(idle[0]) != Gpu::UNKNOWN) return;
      hang_.warnings.emplace_back(
          "The ledger shows what hosts enqueued, not what GPUs ran. A rank that never entered may be held up on its "
          "host, or be waiting for a stuck GPU, its own or a peer's. A recording begun before the hang tells which.");
    }
  }

  void BlameUnknown(const Nodes& idle) {
    std::string summary = absl::StrCat(
        "The state of ", NameRanks(roster_.missing_ranks), " is unknown, as ",
        hang_.failed_hosts.empty() ? "no daemon that was asked has a ledger from there" : "not every host answered",
        ", and the others may be waiting for that.");
    if (!idle.empty()) absl::StrAppend(&summary, " Further candidates: ", Name(idle), ".");
    std::vector<int> candidates;
    std::ranges::merge(roster_.missing_ranks, RanksOf(idle), std::back_inserter(candidates));
    // Ranks that were never asked for are no sign of trouble.
    if (!hang_.failed_hosts.empty()) hang_.findings.push_back({"unknown", {}, candidates, summary});
    if (hang_.failed_hosts.empty() && !idle.empty()) hang_.warnings.push_back(summary);
  }

  void FindUnfinished() {
    const Nodes waiting = Those([&](int node) { return GpuOf(node) == Gpu::COMMUNICATING; });
    if (waiting.empty()) return;
    // Those that stay at an operation which all its members are running.
    std::map<std::pair<uint32_t, uint64_t>, Nodes> running;
    for (const int node : waiting) {
      const Gpu& gpu = ProcessOf(node).device();
      const auto entry = std::ranges::find(NodeAt(node).entries, gpu.operation(), &Entry::position);
      if (!gpu.has_operation() || entry == NodeAt(node).entries.end()) continue;
      Nodes& nodes = running[{entry->line, entry->sequence}];
      nodes.push_back(node);
      if (nodes.size() < std::max<size_t>(LineOf(*entry).seats.size(), 2)) continue;
      return Suspect(
          nodes, "none_finished",
          absl::StrCat("All entered ", Name(*entry), " and none finished, which points to the network or NCCL"));
    }
    Suspect(waiting, "none_finished", "Every operation was entered by all its ranks, and yet some have not finished");
  }

  const HangRoster& roster_;
  Hang& hang_;
  const WaitGraph graph_;
  std::vector<bool> blamed_;
  std::vector<int> doubtful_;  // Ranks that may be either roots or victims.
};

}  // namespace

void FindRoots(const HangRoster& roster, const std::vector<int>& first_ended, bool ended_early, Hang& hang) {
  HangInquiry(roster, hang).Run(first_ended, ended_early);
}

}  // namespace ndtrace
