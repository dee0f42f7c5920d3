#include "daemon/analysis/hang/diagnosis.h"

#include <algorithm>
#include <deque>
#include <functional>
#include <map>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "base/text.h"
#include "daemon/analysis/hang/hardware_events.h"
#include "daemon/analysis/hang/wait_graph.h"
#include "daemon/timeline/job/warnings.h"
#include "proto/records.h"

namespace ndtrace {
namespace {

// A job that ends after such a silence is likely to have been killed for it.
constexpr int64_t kEndedByOthersNs = 10 * kSecond;

std::string NameOperation(const HangOperation& operation) {
  std::string text = absl::StrCat(operation.function, " #", operation.sequence);
  if (operation.bytes) absl::StrAppend(&text, " (", FormatBytes(*operation.bytes), ")");
  if (!operation.peer) return absl::StrCat(text, " among ", NameRanks(operation.group));
  return absl::StrCat(text, operation.function == "Send" ? " to" : " from", " rank ", *operation.peer);
}

// Goes from the strongest evidence to the weakest. A rank becomes a root only if no stronger finding could explain it.
class HangDiagnosis {
 public:
  HangDiagnosis(const SnapshotRanks& job, int64_t pause_ns, Hang& hang)
      : job_(job), pause_ns_(pause_ns), hang_(hang), graph_(job.processes), is_root_(job.size()) {}

  void Run() {
    // Users and watchdogs end the ranks of a hung job, so ending first counts only if it came before the silence.
    const Nodes first_ended = job_.FirstToEnd();
    const auto ended_within = [&](int64_t silence_ns) {
      return std::ranges::any_of(first_ended, [&](int node) { return SilenceBeforeEndNs(node) < silence_ns; });
    };
    const bool ended_early = ended_within(pause_ns_);
    const bool all_ended = NodesWhere([&](int node) { return !job_.Ended(node); }).empty();
    FindSuspended();
    if (ended_early) FindEnded(first_ended);
    if (!ended_early || !all_ended) {
      FindStuckKernels();
      const size_t halted = hang_.findings.size();
      FindSkippedCalls();
      if (hang_.findings.size() == halted) FindMismatchedCollectives();
      if (hang_.findings.size() == halted) FindCycle();
      FindSwappedCalls();
      if (halted > 0 && hang_.findings.size() == halted) FindErrorsBehindHaltedRoots();
      const auto is_conclusive = [](const HangFinding& finding) { return finding.candidates.empty(); };
      FindNeverEntered(ended_early ? first_ended : Nodes(),
                       halted > 0 || !std::ranges::all_of(hang_.findings, is_conclusive));
    }
    if (hang_.findings.empty() && !ended_early && !first_ended.empty()) {
      if (!all_ended || ended_within(std::max(pause_ns_, kEndedByOthersNs))) {
        FindEnded(first_ended);
      } else if (ProcessOf(first_ended[0]).state() == Process::DEAD) {
        hang_.warnings.push_back(
            absl::StrCat("The job had been silent for ", FormatDuration(SilenceBeforeEndNs(first_ended[0])),
                         " when it ended, beginning with ", Name(first_ended),
                         ". A user or a watchdog may have ended it, so that is no sign of a culprit."));
      }
    }
    if (hang_.findings.empty()) FindWaitsOutsideNccl();
    if (hang_.findings.empty()) FindNoneFinished();
    if (hang_.findings.empty()) return;
    std::set<GlobalRank> candidates(undecided_.begin(), undecided_.end());
    for (const HangFinding& each : hang_.findings) candidates.insert(each.candidates.begin(), each.candidates.end());
    hang_.victims =
        RanksOf(NodesWhere([&](int node) { return !is_root_[node] && !candidates.contains(job_.ranks[node]); }));
  }

 private:
  using Call = WaitGraph::Call;
  using Gpu = pb::GpuSnapshot;
  using Process = pb::ProcessSnapshot;
  using Nodes = std::vector<int>;

  const Process& ProcessOf(int node) const { return *job_.processes[node]; }
  Gpu::State GpuOf(int node) const { return ProcessOf(node).device().state(); }
  const WaitGraph::Node& NodeAt(int node) const { return graph_.nodes()[node]; }
  const WaitGraph::Series& SeriesOf(const Call& call) const { return graph_.all_series()[call.series]; }

  // For how long the whole job had been silent when an ended node was last heard.
  int64_t SilenceBeforeEndNs(int node) const { return hang_.quiet_ns - ProcessOf(node).silent_ns() - job_.AgeNs(node); }

  Nodes NodesWhere(const std::function<bool(int)>& chosen) const {
    Nodes nodes;
    for (int node = 0; node < job_.size(); ++node) {
      if (chosen(node)) nodes.push_back(node);
    }
    return nodes;
  }

  std::vector<GlobalRank> RanksOf(const Nodes& nodes) const {
    std::set<GlobalRank> ranks;
    for (const int node : nodes) ranks.insert(job_.ranks[node]);
    return {ranks.begin(), ranks.end()};
  }
  std::string Name(const Nodes& nodes) const { return NameRanks(RanksOf(nodes)); }

  HangOperation OperationOf(const Call& call) const {
    const WaitGraph::Series& series = SeriesOf(call);
    const bool transfers = series.function == pb::FUNCTION_SEND;
    HangOperation operation{std::string(NameAt(kFunctions, series.function + (transfers ? call.participant : 0))),
                            series.hash, call.sequence};
    if (operation.function.empty()) operation.function = "operation";
    if (call.bytes >= 0) operation.bytes = call.bytes;
    if (transfers && series.participants[1 - call.participant].node >= 0)
      operation.peer = job_.ranks[series.participants[1 - call.participant].node];
    operation.group = RanksOf(graph_.members(series.hash));
    return operation;
  }
  std::string Name(const Call& call) const { return NameOperation(OperationOf(call)); }

  void AddRoot(int node, const char* cause, const std::string& what, const std::optional<Call>& call) {
    if (is_root_[node]) return;
    is_root_[node] = true;
    const Process& process = ProcessOf(node);
    HangRoot root{job_.ranks[node], job_.hosts[node]->host(), process.gpu(), process.pid()};
    if (call) root.operation = OperationOf(*call);
    if (GpuOf(node) == Gpu::STUCK) root.kernel = Demangle(process.device().kernel());
    const std::string gpu = IdentifyGpu(*job_.hosts[node], root);
    const std::string summary = absl::StrCat("Rank ", root.rank, " (host ", root.host, ", pid ", root.pid,
                                             gpu.empty() ? "" : ", ", gpu, ") ", what, ".");
    hang_.findings.push_back({cause, {root.rank}, {}, summary, {root}});
  }

  void AddCandidates(const Nodes& nodes, const char* cause, const std::string& what) {
    hang_.findings.push_back({cause, {}, RanksOf(nodes), absl::StrCat(what, ". Candidates: ", Name(nodes), ".")});
  }

  // For a process that is stopped or has ended.
  void AddHaltedRoot(int node, const char* cause, std::string what) {
    first_halt_ns_ = std::max(first_halt_ns_.value_or(0), ProcessOf(node).silent_ns() + job_.AgeNs(node));
    std::optional<Call> call = graph_.MissingCall(node);
    if (call) {
      absl::StrAppend(&what, "; its ledger lacks ", Name(*call));
    } else if (!NodeAt(node).calls.empty()) {
      call = NodeAt(node).calls.back();
      absl::StrAppend(&what, "; it last enqueued ", Name(*call));
    }
    AddRoot(node, cause, what, call);
  }

  void AddEndedRoot(int node) {
    const bool dead = ProcessOf(node).state() == Process::DEAD;
    AddHaltedRoot(
        node, dead ? "dead" : "exited",
        absl::StrCat(dead ? "died " : "exited ", FormatDuration(ProcessOf(node).gone_ns() + job_.AgeNs(node)), " ago"));
  }

  void FindSuspended() {
    for (int node = 0; node < job_.size(); ++node) {
      const std::string silence = FormatDuration(ProcessOf(node).silent_ns());
      if (ProcessOf(node).state() == Process::SUSPENDED) {
        AddHaltedRoot(node, "stopped", "has been stopped by a signal or a debugger for " + silence);
      } else if (ProcessOf(node).ended_suspended()) {
        AddHaltedRoot(node, "stopped",
                      "was stopped by a signal or a debugger " + silence + " ago, and has been killed since");
      } else if (ProcessOf(node).state() == Process::SILENT) {
        AddHaltedRoot(node, "stopped", "has sent no heartbeat for " + silence + ", so it is stopped or frozen");
      }
    }
  }

  void FindEnded(Nodes first) {
    const Nodes ended = NodesWhere([&](int node) { return job_.Ended(node); });
    // The job was cancelled, or came to its end.
    if (first.size() == job_.ranks.size() + job_.missing_ranks.size()) return;
    const bool alone = std::ranges::all_of(
        first, [&](int node) { return job_.whole_processes[node] == job_.whole_processes[first[0]]; });
    std::set<const pb::HostSnapshot*> surviving;
    for (const int node : NodesWhere([&](int each) { return !job_.Ended(each); })) surviving.insert(job_.hosts[node]);
    // A launcher that ends some of its ranks ends them all.
    const bool spontaneous = first.size() == ended.size() &&
                             std::ranges::all_of(first, [&](int node) { return surviving.contains(job_.hosts[node]); });
    const auto finished = [&](int node) {
      return ProcessOf(node).state() == Process::EXITED && !graph_.MissingCall(node);
    };
    if (std::ranges::all_of(first, finished)) return;
    if (alone || spontaneous) {
      for (const int node : first) AddEndedRoot(node);
    } else {
      AddCandidates(first, "dead", "Several ranks ended first, too close together to tell which one began it");
    }
    Nodes later;
    std::ranges::set_difference(ended, first, std::back_inserter(later));
    if (later.empty()) return;
    hang_.warnings.push_back(absl::StrCat("Taken for victims, as they ended later: ", Name(later), "."));
  }

  void FindStuckKernels() {
    for (const int node : NodesWhere([&](int each) { return GpuOf(each) == Gpu::STUCK; })) {
      AddRoot(node, "stuck_kernel", "has its GPU stuck in the kernel " + Demangle(ProcessOf(node).device().kernel()),
              std::nullopt);
    }
  }

  // Whether another participant than `node` enqueued that operation as part of its own pattern.
  bool PeerEnqueuedAsUsual(int node, const Call& wanted) const {
    return std::ranges::any_of(SeriesOf(wanted).participants, [&](const WaitGraph::Participant& participant) {
      if (participant.node < 0 || participant.node == node) return false;
      const WaitGraph::Node& peer = NodeAt(participant.node);
      return std::ranges::any_of(peer.calls, [&](const Call& call) {
        return call.series == wanted.series && call.sequence == wanted.sequence &&
               peer.pattern.FollowedAt(call.position);
      });
    });
  }

  void FindSkippedCalls() {
    for (int node = 0; node < job_.size(); ++node) {
      const WaitGraph::Node& own = NodeAt(node);
      if (!own.expected || own.pattern.skipped() == 0 || !own.blocked()) continue;
      const uint32_t position = graph_.BlockingCall(node).position;
      if (position > own.pattern.deviation() && !own.pattern.DeviatesAt(position, /*steps=*/2)) continue;
      // A pipeline leaves transfers out whenever it drains. An all-to-all has one with itself.
      const WaitGraph::Series& series = SeriesOf(*own.expected);
      const std::vector<int>& members = graph_.members(series.hash);
      if (series.function == pb::FUNCTION_SEND && own.pattern.skipped() < 2 * members.size()) continue;
      const auto went_on = [&](int member) {
        return NodeAt(member).blocked() && NodeAt(member).pattern.FollowedAt(graph_.BlockingCall(member).position) &&
               SeriesOf(graph_.BlockingCall(member)).hash == series.hash;
      };
      if (series.function == pb::FUNCTION_SEND ? std::ranges::none_of(members, went_on)
                                               : !PeerEnqueuedAsUsual(node, *own.expected)) {
        continue;
      }
      AddRoot(node, "skipped",
              absl::StrCat("skipped ", Name(*own.expected), ", which its earlier steps had there, and now waits in ",
                           Name(graph_.BlockingCall(node))),
              own.expected);
    }
  }

  // A swap causes a cycle, but that may not have formed yet if another root blocks some of its ranks.
  void FindSwappedCalls() {
    for (int node = 0; node < job_.size(); ++node) {
      const WaitGraph::Node& own = NodeAt(node);
      if (!own.expected || !own.pattern.swapped() || !own.blocked()) continue;
      if (graph_.BlockingCall(node).position != own.pattern.deviation()) continue;
      if (!PeerEnqueuedAsUsual(node, *own.expected)) continue;
      AddRoot(node, "other_operation",
              absl::StrCat("entered ", Name(graph_.BlockingCall(node)), " ahead of ", Name(*own.expected),
                           ", unlike in its earlier steps"),
              graph_.BlockingCall(node));
    }
  }

  // In the replay, a halted root blocks its peers before they come to another rank's error, the more so as its ledger
  // may lack its last calls. So the ledgers are replayed again without those roots.
  void FindErrorsBehindHaltedRoots() {
    std::vector<const Process*> processes = job_.processes;
    std::deque<Process> without_ledgers;
    for (const int node : NodesWhere([&](int each) { return is_root_[each]; })) {
      Process& stand_in = without_ledgers.emplace_back();
      *stand_in.mutable_communicators() = ProcessOf(node).communicators();
      stand_in.mutable_ledger()->set_partial(true);
      processes[node] = &stand_in;
    }
    WaitGraph whole = std::exchange(graph_, WaitGraph(processes));
    const size_t halted = hang_.findings.size();
    FindSkippedCalls();
    if (hang_.findings.size() == halted) FindMismatchedCollectives();
    if (hang_.findings.size() == halted) FindCycle();
    FindSwappedCalls();
    graph_ = std::move(whole);
    if (hang_.findings.size() == halted) MarkRanksOffPattern();
  }

  // Where the halted root was a rank's only peer, nothing confirms that rank's error. It is no mere victim, though.
  void MarkRanksOffPattern() {
    const Nodes off_pattern = NodesWhere([&](int node) {
      const WaitGraph::Node& own = NodeAt(node);
      return !is_root_[node] && !own.calls.empty() && own.pattern.DeviatesAt(own.calls.back().position, /*steps=*/2);
    });
    // If many deviate, the job has come to another part of its program.
    if (off_pattern.empty() || off_pattern.size() > std::max(1, job_.size() / 8)) return;
    undecided_ = RanksOf(off_pattern);
    hang_.warnings.push_back(absl::StrCat("The calls of ", Name(off_pattern),
                                          " left the order of earlier steps, which may be a second cause."));
  }

  // Whether the node had long been silent by the time that any root halted, so that none of them can have caused it.
  bool FellSilentBeforeRoots(int node) const {
    return first_halt_ns_ && ProcessOf(node).quiet_ns() - *first_halt_ns_ >= std::max(pause_ns_, kEndedByOthersNs) &&
           !HasIncompleteLedger(node) && !graph_.HasUnreceivedSend(node);
  }

  // The nodes that deviate from their patterns. Empty if all do, or if one has no pattern.
  Nodes NodesOffPattern(const Nodes& nodes) const {
    Nodes off_pattern;
    for (const int node : nodes) {
      if (!NodeAt(node).pattern.known()) return {};
      if (NodeAt(node).pattern.DeviatesAt(graph_.BlockingCall(node).position)) off_pattern.push_back(node);
    }
    return off_pattern.size() < nodes.size() ? off_pattern : Nodes();
  }

  // A communicator runs its collectives in order, so members that are blocked in different ones are mismatched.
  void FindMismatchedCollectives() {
    std::map<uint64_t, std::map<std::pair<uint32_t, int64_t>, Nodes>> by_communicator;
    for (int node = 0; node < job_.size(); ++node) {
      if (!NodeAt(node).blocked()) continue;
      const Call& blocking = graph_.BlockingCall(node);
      const bool grouped = blocking.grouped_with_previous ||
                           (&blocking != &NodeAt(node).calls.back() && (&blocking + 1)->grouped_with_previous);
      // Where a ledger begins after a gap, it may begin later than the others.
      const bool after_gap = NodeAt(node).next == 0 && ProcessOf(node).ledger().partial();
      if (SeriesOf(blocking).function == pb::FUNCTION_SEND || blocking.bytes < 0 || grouped || after_gap) continue;
      by_communicator[SeriesOf(blocking).hash][{blocking.series, blocking.bytes}].push_back(node);
    }
    for (const auto& [hash, by_call] : by_communicator) {
      if (by_call.size() > 1) ReportMismatch(by_call);
    }
  }

  void ReportMismatch(const std::map<std::pair<uint32_t, int64_t>, Nodes>& by_call) {
    Nodes all;
    const Nodes* right = &by_call.begin()->second;
    for (const auto& [operation, nodes] : by_call) {
      all.insert(all.end(), nodes.begin(), nodes.end());
      if (nodes.size() > right->size()) right = &nodes;
    }
    std::ranges::sort(all);
    const Nodes off_pattern = NodesOffPattern(all);
    bool decided = 2 * right->size() > all.size();
    for (const auto& [operation, nodes] : by_call) {
      Nodes others;
      std::ranges::set_difference(all, nodes, std::back_inserter(others));
      if (others == off_pattern) right = &nodes, decided = true;
    }
    const Call& correct = graph_.BlockingCall(right->front());
    const auto cause_of = [&](int node) {
      return graph_.BlockingCall(node).series == correct.series ? "other_size" : "other_operation";
    };
    Nodes wrong;
    std::ranges::set_difference(all, *right, std::back_inserter(wrong));
    const std::string contrast = absl::StrCat(" where ", Name(*right), " entered ", Name(correct));
    if (!decided) {
      const Nodes one = {wrong.front()};
      return AddCandidates(
          all, cause_of(one[0]),
          absl::StrCat("Ranks disagree: ", Name(one), " entered ", Name(graph_.BlockingCall(one[0])), contrast));
    }
    for (const int node : wrong) {
      AddRoot(node, cause_of(node), absl::StrCat("entered ", Name(graph_.BlockingCall(node)), contrast),
              graph_.BlockingCall(node));
    }
  }

  void FindCycle() {
    constexpr size_t kLinksShown = 4;
    for (const Nodes& cycle : graph_.cycles()) {
      std::string links;
      for (size_t i = 0; i < std::min(cycle.size(), kLinksShown); ++i) {
        absl::StrAppend(&links, i == 0 ? "" : "; ", "rank ", job_.ranks[cycle[i]], " waits for rank ",
                        job_.ranks[cycle[(i + 1) % cycle.size()]], " in ", Name(graph_.BlockingCall(cycle[i])));
      }
      if (cycle.size() > kLinksShown) absl::StrAppend(&links, "; and ", cycle.size() - kLinksShown, " more");
      // The pattern may be a microbatch's and not a step's. Every rank deviates from that when its microbatches end.
      const auto usual = [&](int node) {
        return NodeAt(node).pattern.OccursInEveryStep(graph_.BlockingCall(node).position);
      };
      const Nodes off_pattern = NodesOffPattern(cycle);
      if (off_pattern.size() == 1 && std::ranges::all_of(cycle, usual)) {
        AddRoot(off_pattern[0], "cycle", "left the order of its earlier steps, which closed a cycle: " + links,
                graph_.BlockingCall(off_pattern[0]));
      } else if (hang_.findings.empty()) {
        AddCandidates(cycle, "cycle",
                      "Ranks wait in a cycle, and their earlier steps do not tell which one is wrong: " + links);
      }
    }
  }

  // Whether all members of its last operation have enqueued nothing since. Any one's GPU may then hold the others up.
  bool PeersEndAtSameCall(int node) const {
    if (NodeAt(node).calls.empty()) return false;
    const Call& last = NodeAt(node).calls.back();
    const auto ends_there = [&](const WaitGraph::Participant& participant) {
      return participant.node >= 0 && !NodeAt(participant.node).calls.empty() &&
             NodeAt(participant.node).calls.back().series == last.series;
    };
    return SeriesOf(last).participants.size() > 1 && std::ranges::all_of(SeriesOf(last).participants, ends_there);
  }

  bool HasIncompleteLedger(int node) const {
    const Process& process = ProcessOf(node);
    // A daemon that was restarted during the hang has seen none of its operations.
    return process.ledger().graphs() || process.ledger().unlisted() || process.lost_operations() > 0 ||
           (process.ledger().channels().empty() && process.ledger().partial());
  }

  // Ranks that wait for nobody, and that others wait for. If `explained`, there is a root that may never run what it
  // has enqueued, so that others wait where the ledgers do not show it.
  void FindNeverEntered(const Nodes& first_ended, bool explained) {
    Nodes idle = NodesWhere([&](int node) {
      const bool waits = GpuOf(node) == Gpu::COMMUNICATING || (GpuOf(node) != Gpu::IDLE && NodeAt(node).blocked());
      return !is_root_[node] && !waits && graph_.MissingCall(node);
    });
    const auto add_root = [&](int node) {
      if (std::ranges::binary_search(first_ended, node)) return AddEndedRoot(node);
      const char* gpu = GpuOf(node) == Gpu::IDLE   ? ", and its GPU is idle"
                        : GpuOf(node) == Gpu::BUSY ? ", and its GPU is still working"
                                                   : "";
      const std::string end =
          job_.Ended(node) && SilenceBeforeEndNs(node) > 0
              ? "; it ended after the job had been silent for " + FormatDuration(SilenceBeforeEndNs(node))
              : "";
      AddRoot(node, "never_entered", absl::StrCat("never entered ", Name(*graph_.MissingCall(node)), gpu, end),
              graph_.MissingCall(node));
    };
    const bool only_halts = std::ranges::all_of(hang_.findings, [](const HangFinding& finding) {
      return !finding.ranks.empty() &&
             (finding.cause == "stopped" || finding.cause == "dead" || finding.cause == "exited");
    });
    Nodes certain = idle;
    std::erase_if(certain, [&](int node) {
      return !(GpuOf(node) == Gpu::IDLE && ProcessOf(node).lost_operations() == 0) &&
             !(only_halts && FellSilentBeforeRoots(node) && (idle.size() == 1 || !PeersEndAtSameCall(node)));
    });
    std::ranges::for_each(certain, add_root);
    std::erase_if(idle, [&](int node) { return is_root_[node]; });
    const auto may_be_sending = [&](int node) { return graph_.HasUnreceivedSend(node); };
    if (!hang_.findings.empty() || !std::ranges::all_of(idle, may_be_sending)) std::erase_if(idle, may_be_sending);

    if (explained) {
      if (idle.empty()) return;
      std::ranges::copy(RanksOf(idle), std::back_inserter(undecided_));
      hang_.warnings.push_back(
          absl::StrCat("The ledger shows no open operation on ", Name(idle),
                       ". Such a rank may wait for work that a root enqueued and never ran, or be a "
                       "second cause."));
    } else if (hang_.findings.empty() && !job_.missing_ranks.empty()) {
      ReportMissingRanks(idle);
    } else if (std::ranges::any_of(idle, [&](int node) {
                 return HasIncompleteLedger(node) || may_be_sending(node) ||
                        (idle.size() > 1 && PeersEndAtSameCall(node));
               })) {
      AddCandidates(
          idle, "never_entered",
          absl::StrCat("Others wait for ranks that have enqueued nothing more, such as ", Name(Nodes{idle[0]}), " in ",
                       Name(*graph_.MissingCall(idle[0])), ". The ledgers cannot show whether those are waiting too"));
    } else if (!idle.empty()) {
      std::ranges::for_each(idle, add_root);
      if (GpuOf(idle[0]) != Gpu::UNKNOWN || ProcessOf(idle[0]).device().withheld()) return;
      hang_.warnings.emplace_back(
          "The ledger shows what hosts enqueued, not what GPUs ran. A rank that never entered may be held up on its "
          "host, or be waiting for a stuck GPU, its own or a peer's. A recording begun before the hang tells which.");
    }
  }

  void ReportMissingRanks(const Nodes& idle) {
    std::string summary = absl::StrCat(
        "The state of ", NameRanks(job_.missing_ranks), " is unknown, as ",
        hang_.failed_hosts.empty() ? "no daemon that was asked has a ledger from there" : "not every host answered",
        ", and the others may be waiting for that.");
    if (!idle.empty()) absl::StrAppend(&summary, " Further candidates: ", Name(idle), ".");
    std::vector<GlobalRank> candidates;
    std::ranges::merge(job_.missing_ranks, RanksOf(idle), std::back_inserter(candidates));
    // Ranks on hosts that were never asked are no sign of trouble.
    if (!hang_.failed_hosts.empty()) hang_.findings.push_back({"unknown", {}, candidates, summary});
    if (hang_.failed_hosts.empty() && !idle.empty()) hang_.warnings.push_back(summary);
  }

  // No ledger has the operations of other libraries, so only the GPUs show who waits for whom.
  void FindWaitsOutsideNccl() {
    const Nodes waiting = NodesWhere([&](int node) {
      const Gpu& gpu = ProcessOf(node).device();
      return gpu.state() == Gpu::COMMUNICATING && !gpu.has_operation() && !gpu.kernel().empty() &&
             !absl::StrContains(gpu.kernel(), "nccl");
    });
    if (waiting.empty()) return;
    const std::string kernel = "the kernel " + Demangle(ProcessOf(waiting[0]).device().kernel());
    const Nodes others = NodesWhere([&](int node) { return GpuOf(node) != Gpu::COMMUNICATING; });
    if (!job_.missing_ranks.empty()) {
      ReportMissingRanks(others);
    } else if (others.empty()) {
      AddCandidates(waiting, "none_finished",
                    absl::StrCat("All ranks are communicating, and ", kernel, " does not end"));
    } else if (others.size() == 1 && GpuOf(others[0]) == Gpu::IDLE) {
      AddRoot(others[0], "never_entered",
              absl::StrCat("never entered ", kernel, ", which is running on ", Name(waiting), ", and its GPU is idle"),
              std::nullopt);
    } else {
      AddCandidates(others, "never_entered",
                    absl::StrCat("On ", Name(waiting), ", ", kernel, " waits for peers that no ledger names"));
    }
  }

  void FindNoneFinished() {
    const Nodes waiting = NodesWhere([&](int node) { return GpuOf(node) == Gpu::COMMUNICATING; });
    if (waiting.empty()) return;
    // Looks for an operation whose kernel is running on all its participants.
    std::map<std::pair<uint32_t, uint64_t>, Nodes> running;
    for (const int node : waiting) {
      const Gpu& gpu = ProcessOf(node).device();
      const auto call = std::ranges::find(NodeAt(node).calls, gpu.operation(), &Call::position);
      if (!gpu.has_operation() || call == NodeAt(node).calls.end()) continue;
      Nodes& nodes = running[{call->series, call->sequence}];
      nodes.push_back(node);
      if (nodes.size() < std::max<size_t>(SeriesOf(*call).participants.size(), 2)) continue;
      return AddCandidates(
          nodes, "none_finished",
          absl::StrCat("All entered ", Name(*call), " and none finished, which points to the network or NCCL"));
    }
    AddCandidates(waiting, "none_finished",
                  "Every operation was entered by all its ranks, and yet some have not finished");
  }

  const SnapshotRanks& job_;
  const int64_t pause_ns_;
  Hang& hang_;
  WaitGraph graph_;
  std::vector<bool> is_root_;
  std::optional<int64_t> first_halt_ns_;  // Since the first root was stopped or ended.
  std::vector<GlobalRank> undecided_;     // Ranks that may be either roots or victims.
};

}  // namespace

void DiagnoseHang(const SnapshotRanks& job, int64_t pause_ns, Hang& hang) { HangDiagnosis(job, pause_ns, hang).Run(); }

}  // namespace ndtrace
