#include "daemon/analysis/hang/dump_diagnosis.h"

#include <algorithm>
#include <map>
#include <set>

#include "absl/strings/str_cat.h"
#include "base/limits.h"
#include "base/text.h"
#include "daemon/timeline/job/warnings.h"
#include "proto/records.h"

namespace ndtrace {
namespace {

class DumpDiagnosis {
 public:
  DumpDiagnosis(const SnapshotRanks& job, Hang& hang) : job_(job), hang_(hang), blocked_in_(job.size()) {
    for (int node = 0; node < job.size(); ++node) {
      nodes_[job.ranks[node]] = node;
      for (const pb::Communicator& each : job.processes[node]->communicators()) {
        ids_[{node, each.hash()}] = each.id();
        hashes_[{node, each.id()}] = each.hash();
        if (each.members().empty()) continue;
        members_[each.hash()].clear();
        for (const int member : each.members()) members_[each.hash()].push_back(GlobalRank{member});
      }
      for (const Dumped& operation : DumpOf(node).operations()) {
        if (operation.state() == Dumped::COMPLETED) continue;
        if (!blocked_in_[node].empty() && !operation.batched_with_previous()) break;
        blocked_in_[node].push_back(&operation);
      }
    }
  }

  void Run() {
    std::map<std::pair<uint64_t, uint64_t>, Site> collectives;
    for (int node = 0; node < job_.size(); ++node) {
      for (const Dumped* operation : blocked_in_[node]) {
        const Site site{node, operation};
        IsPointToPoint(operation->function())
            ? JudgeTransfer(site)
            : void(collectives.try_emplace({HashOf(site), operation->sequence()}, site));
      }
    }
    for (const auto& [key, site] : collectives) JudgeCollective(site);
    for (const auto& [node, site] : never_entered_)
      AddRoot(node, "never_entered", "never entered " + Name(site, node), site);
    JudgeMissingRanks();
    if (hang_.findings.empty()) JudgeWhatIsLeft();
    Conclude();
  }

 private:
  using Dumped = pb::DumpedOperation;
  // An operation in one rank's dump.
  struct Site {
    int node;
    const Dumped* operation;
  };

  const pb::Dump& DumpOf(int node) const { return job_.processes[node]->dump(); }
  uint64_t HashOf(const Site& site) const {
    const auto found = hashes_.find({site.node, site.operation->communicator()});
    return found != hashes_.end() ? found->second : 0;
  }
  std::vector<GlobalRank> MembersOf(const Site& site) const {
    const auto found = members_.find(HashOf(site));
    return found != members_.end() ? found->second : std::vector<GlobalRank>();
  }
  // The node's own id for the site's communicator, or 0.
  uint32_t IdOn(int node, const Site& site) const {
    const auto found = ids_.find({node, HashOf(site)});
    return found != ids_.end() ? found->second : 0;
  }
  bool IsBlockedIn(int node, const Dumped* operation) const {
    return std::ranges::count(blocked_in_[node], operation) > 0;
  }

  // As `node` has it, or would have: for the site's peer, a send is a receive.
  HangOperation OperationOf(const Site& site, int node) const {
    const Dumped& own = *site.operation;
    const bool mirrored = IsPointToPoint(own.function()) && node != site.node;
    int function = own.function();
    if (mirrored) function = function == pb::FUNCTION_SEND ? pb::FUNCTION_RECV : pb::FUNCTION_SEND;
    const std::string_view name = own.name().ends_with("barrier") ? "Barrier" : NameAt(kFunctions, function);
    HangOperation operation{name.empty() ? own.name() : std::string(name), HashOf(site), own.sequence()};
    if (own.has_bytes()) operation.bytes = own.bytes();
    if (own.has_peer()) operation.peer = mirrored ? job_.ranks[site.node] : GlobalRank{own.peer()};
    operation.group = MembersOf(site);
    return operation;
  }

  std::string Name(const Site& site, int node) const {
    const HangOperation operation = OperationOf(site, node);
    const std::string size = operation.bytes ? absl::StrCat(" (", FormatBytes(*operation.bytes), ")") : "";
    // The two ends of a transfer number it differently.
    if (operation.peer)
      return absl::StrCat(operation.function, size, operation.function == "Send" ? " to" : " from", " rank ",
                          *operation.peer);
    return absl::StrCat(operation.function, " #", operation.sequence, size, " among ", NameRanks(operation.group));
  }

  void AddRoot(int node, const char* cause, const std::string& what, const Site& site) {
    const GlobalRank rank = job_.ranks[node];
    if (!roots_.insert(rank).second) return;
    const std::string summary = absl::StrCat("Rank ", rank, " (", DumpOf(node).file(), ") ", what, ".");
    hang_.findings.push_back(
        {cause,
         {rank},
         {},
         summary,
         {{.rank = rank, .host = job_.hosts[node]->host(), .operation = OperationOf(site, node)}}});
  }

  void AddCandidates(const std::set<GlobalRank>& ranks, const char* cause, const std::string& what) {
    const std::vector<GlobalRank> listed(ranks.begin(), ranks.end());
    hang_.findings.push_back({cause, {}, listed, absl::StrCat(what, ". Candidates: ", NameRanks(listed), ".")});
  }

  // `node` has not reached the site's operation.
  void NoteAwaited(int node, const Site& site) {
    if (blocked_in_[node].empty()) never_entered_.try_emplace(node, site);
    awaited_.insert(job_.ranks[node]);
  }

  void JudgeTransfer(const Site& site) {
    const Dumped& own = *site.operation;
    if (!own.has_peer() || own.peer() == job_.ranks[site.node]) return;
    const auto peer = nodes_.find(GlobalRank{own.peer()});
    if (peer == nodes_.end()) return void(unexplained_.try_emplace(GlobalRank{own.peer()}, site));
    const auto answers = [&](const Dumped& other) {
      return other.communicator() == IdOn(peer->second, site) && IsPointToPoint(other.function()) &&
             other.function() != own.function() && other.has_peer() && other.peer() == job_.ranks[site.node];
    };
    const auto& blocked = blocked_in_[peer->second];
    if (std::ranges::any_of(blocked, [&](const Dumped* other) { return answers(*other); }))
      return void(entered_by_all_.push_back(site));
    // A batch has one state, so a part of it may have ended while another is stuck.
    if (blocked_in_[site.node].size() > 1 && blocked.empty())
      return void(maybe_awaited_.try_emplace(peer->second, site));
    NoteAwaited(peer->second, site);
  }

  void JudgeCollective(const Site& site) {
    std::map<std::tuple<std::string, uint64_t>, std::vector<Site>> by_call;
    std::vector<GlobalRank> missing;
    std::vector<Site> not_started;
    bool all_reached = true, any_started = false;
    for (const GlobalRank member : MembersOf(site)) {
      const auto found = nodes_.find(member);
      if (found == nodes_.end()) {
        missing.push_back(member);
        continue;
      }
      const int node = found->second;
      const uint32_t id = IdOn(node, site);
      const auto& operations = DumpOf(node).operations();
      const auto own = std::find_if(operations.begin(), operations.end(), [&](const Dumped& each) {
        return each.communicator() == id && !IsPointToPoint(each.function()) &&
               each.sequence() == site.operation->sequence();
      });
      if (own != operations.end()) {
        by_call[{OperationOf({node, &*own}, node).function, own->bytes()}].push_back({node, &*own});
        any_started |= own->state() == Dumped::STARTED;
        if (own->state() == Dumped::SCHEDULED && IsBlockedIn(node, &*own)) not_started.push_back({node, &*own});
      }
      const auto last = DumpOf(node).last_sequences().find(id);
      const bool entered = last != DumpOf(node).last_sequences().end() && last->second >= site.operation->sequence();
      if (entered && (own == operations.end() || own->state() == Dumped::COMPLETED || IsBlockedIn(node, &*own)))
        continue;
      all_reached = false;
      NoteAwaited(node, site);
    }
    if (by_call.size() > 1) return ReportMismatch(by_call);
    if (!all_reached) return;
    // Only with TORCH_NCCL_ENABLE_TIMING does a dump tell a started operation from a scheduled one.
    for (const Site& each : any_started ? not_started : std::vector<Site>()) {
      AddRoot(each.node, "stuck_kernel",
              absl::StrCat("enqueued ", Name(each, each.node), ", but its GPU is still in earlier work"), each);
    }
    for (const GlobalRank rank : missing) unexplained_.try_emplace(rank, site);
    if (missing.empty()) entered_by_all_.push_back(site);
  }

  void ReportMismatch(const std::map<std::tuple<std::string, uint64_t>, std::vector<Site>>& by_call) {
    const auto most = std::ranges::max_element(by_call, {}, [](const auto& each) { return each.second.size(); });
    const Site& usual = most->second.front();
    std::set<GlobalRank> all;
    std::vector<GlobalRank> agreeing;
    for (const auto& [call, sites] : by_call) {
      for (const Site& each : sites) all.insert(job_.ranks[each.node]);
    }
    for (const Site& each : most->second) agreeing.push_back(job_.ranks[each.node]);
    const std::string contrast = absl::StrCat(" where ", NameRanks(agreeing), " entered ", Name(usual, usual.node));
    for (const auto& [call, sites] : by_call) {
      if (call == most->first) continue;
      const char* cause = std::get<0>(call) == std::get<0>(most->first) ? "other_size" : "other_operation";
      if (2 * agreeing.size() <= all.size()) {
        return AddCandidates(all, cause,
                             absl::StrCat("Ranks disagree: rank ", job_.ranks[sites[0].node], " entered ",
                                          Name(sites[0], sites[0].node), contrast));
      }
      for (const Site& each : sites)
        AddRoot(each.node, cause, absl::StrCat("entered ", Name(each, each.node), contrast), each);
    }
  }

  // A rank without a dump may have died, or may be waiting for another that is stuck.
  void JudgeMissingRanks() {
    if (!maybe_awaited_.empty() && hang_.findings.empty() && unexplained_.empty()) {
      std::set<GlobalRank> ranks;
      for (const auto& [node, site] : maybe_awaited_) ranks.insert(job_.ranks[node]);
      const auto& [node, site] = *maybe_awaited_.begin();
      if (ranks.size() == 1) return AddRoot(node, "never_entered", "never entered " + Name(site, node), site);
      return AddCandidates(ranks, "never_entered",
                           "A batch of sends and receives waits for ranks that have enqueued nothing more");
    }
    if (unexplained_.empty()) return;
    std::set<GlobalRank> ranks;
    for (const auto& [rank, site] : unexplained_) ranks.insert(rank);
    const auto& [rank, site] = *unexplained_.begin();
    const std::string waiting = absl::StrCat("rank ", job_.ranks[site.node], " waits in ", Name(site, site.node));
    if (!hang_.findings.empty()) {
      hang_.warnings.push_back(absl::StrCat("Others also wait for ", NameRanks({ranks.begin(), ranks.end()}),
                                            ". With no dump, such a rank may be a victim or a second cause."));
    } else if (job_.missing_ranks.size() == 1) {
      roots_.insert(rank);
      const std::string summary = absl::StrCat("Rank ", rank, " left no dump, so it has probably died or frozen; ",
                                               waiting, ", which lacks no other rank.");
      hang_.findings.push_back({"dead", {rank}, {}, summary, {{.rank = rank, .host = "unknown"}}});
    } else {
      ranks.insert(job_.missing_ranks.begin(), job_.missing_ranks.end());
      AddCandidates(ranks, "dead", absl::StrCat("The others wait only for ranks that left no dump: ", waiting));
    }
  }

  void JudgeWhatIsLeft() {
    if (!entered_by_all_.empty()) {
      const Site& site = entered_by_all_.front();
      const std::vector<GlobalRank> members =
          site.operation->has_peer() ? std::vector{job_.ranks[site.node], GlobalRank{site.operation->peer()}}
                                     : MembersOf(site);
      AddCandidates(
          {members.begin(), members.end()}, "none_finished",
          absl::StrCat(
              "All entered ", Name(site, site.node),
              " and none finished. That points to the network or NCCL, or to a GPU that is stuck in earlier work"));
    } else if (!awaited_.empty()) {
      AddCandidates(
          awaited_, "cycle",
          "Every rank that is waited for is itself waiting, so they called their operations in different orders");
    }
  }

  void Conclude() {
    const size_t blocked = std::ranges::count_if(blocked_in_, [](const auto& each) { return !each.empty(); });
    hang_.state = hang_.findings.empty() ? "inconclusive" : "hung";
    hang_.summary = blocked == 0
                        ? "No dump has an unfinished operation, so no rank was waiting in one when they were written."
                        : absl::StrCat("In Flight Recorder's dumps, ", blocked, " of ", job_.size(),
                                       " ranks have an unfinished operation.");
    if (blocked > 0) {
      hang_.warnings.emplace_back(
          "A dump is one moment, and has only the operations that went through torch.distributed. It "
          "cannot show that they were stuck, or what a rank was doing outside them.");
    }
    if (std::ranges::any_of(job_.processes, [](const auto* each) { return each->dump().arbitrary_rank(); }))
      hang_.warnings.emplace_back(
          "Some dumps do not tell their ranks, so those numbers are arbitrary. Go by the files' names.");
    if (std::ranges::any_of(job_.processes, [](const auto* each) { return each->dump().inferred_members(); })) {
      hang_.warnings.emplace_back(
          "Gloo's dumps list no process groups, so their members are inferred from who used them. They also show a "
          "failed operation as finished. If a rank left no dump, it may be the cause, and the named rank its victim.");
    }
    std::set<GlobalRank> no_victims = roots_;
    for (const HangFinding& finding : hang_.findings)
      no_victims.insert(finding.candidates.begin(), finding.candidates.end());
    for (int node = 0; node < job_.size() && !hang_.findings.empty(); ++node) {
      if (!blocked_in_[node].empty() && !no_victims.contains(job_.ranks[node]))
        hang_.victims.push_back(job_.ranks[node]);
    }
  }

  const SnapshotRanks& job_;
  Hang& hang_;
  std::map<GlobalRank, int> nodes_;
  std::map<std::pair<int, uint64_t>, uint32_t> ids_;     // By node and hash,
  std::map<std::pair<int, uint32_t>, uint64_t> hashes_;  // and by node and id.
  std::map<uint64_t, std::vector<GlobalRank>> members_;
  std::vector<std::vector<const Dumped*>> blocked_in_;  // By node: its first unfinished operation, or that one's batch.

  std::set<GlobalRank> roots_, awaited_;
  std::map<int, Site> never_entered_, maybe_awaited_;  // By node, with an operation that waits for it.
  std::map<GlobalRank, Site> unexplained_;             // Ranks without a dump, with an operation that lacks no other.
  std::vector<Site> entered_by_all_;
};

}  // namespace

void DiagnoseDumps(const SnapshotRanks& job, Hang& hang) { DumpDiagnosis(job, hang).Run(); }

}  // namespace ndtrace
