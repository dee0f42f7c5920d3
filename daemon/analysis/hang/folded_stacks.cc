#include "daemon/analysis/hang/folded_stacks.h"

#include <algorithm>
#include <map>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "base/text.h"

namespace ndtrace {
namespace {

using Problems = std::map<std::string, std::vector<GlobalRank>>;

std::string ThreadStateName(const std::string& letter) {
  static const auto& names =
      *new std::map<std::string, std::string>{{"R", "running"}, {"S", "sleeping"}, {"D", "uninterruptible"},
                                              {"T", "stopped"}, {"t", "stopped"},  {"Z", "ended"}};
  return names.contains(letter) ? names.at(letter) : letter;
}

// Pools number their threads, and CUDA puts an address into the names of its own.
std::string WithoutNumber(const std::string& name) {
  const size_t digit = name.find_first_of("0123456789");
  return digit == std::string::npos ? name : name.substr(0, digit) + "*";
}

FoldedThread::Role RoleOf(const pb::ThreadStack& thread, bool has_stack) {
  if (thread.child() != 0) return has_stack ? FoldedThread::kChildPython : FoldedThread::kChildNative;
  return thread.main() ? FoldedThread::kMain : has_stack ? FoldedThread::kPython : FoldedThread::kNative;
}

std::vector<FoldedThread> Fold(const SnapshotRanks& job, const std::vector<int>& chosen, Problems& problems) {
  StackTable table;
  std::map<std::tuple<FoldedThread::Role, uint32_t, std::string, std::string, std::string>, FoldedThread> folded;
  for (int node = 0; node < job.size(); ++node) {
    const GlobalRank rank = job.ranks[node];
    if (!chosen.empty() && !std::ranges::binary_search(chosen, static_cast<int>(rank))) continue;
    const pb::ProcessSnapshot& process = *job.whole_processes[node];
    const pb::ProcessStacks& stacks = process.stacks();
    const absl::StatusOr<std::vector<uint32_t>> numbers = table.Merge(stacks.table());
    if (!numbers.ok() || !stacks.problem().empty()) {
      problems[numbers.ok() ? stacks.problem() : absl::StrCat(numbers.status().message())].push_back(rank);
    } else if (!process.has_stacks()) {
      problems[job.Ended(node) ? "it has ended" : "its daemon did not ask for stacks"].push_back(rank);
    }
    for (const pb::ThreadStack& thread : stacks.threads()) {
      const uint32_t stack = numbers.ok() && thread.stack() < numbers->size() ? (*numbers)[thread.stack()] : 0;
      const FoldedThread::Role role = RoleOf(thread, stack != 0);
      const std::string name = thread.main() ? thread.name() : WithoutNumber(thread.name());
      const std::string state = ThreadStateName(thread.state());
      FoldedThread& entry =
          stack != 0 ? folded[{role, stack, "", "", ""}] : folded[{role, 0, name, state, thread.blocked_in()}];
      if (entry.threads == 0) {
        entry = {role,
                 {},
                 0,
                 table.Frames(stack),
                 name,
                 state,
                 thread.blocked_in(),
                 thread.holds_gil(),
                 thread.collects_garbage()};
      }
      ++entry.threads;
      if (entry.ranks.empty() || entry.ranks.back() != rank) entry.ranks.push_back(rank);
    }
  }
  std::vector<FoldedThread> threads;
  for (auto& [key, thread] : folded) threads.push_back(std::move(thread));
  const auto order = [](const FoldedThread& each) { return std::tuple(each.role, each.ranks.size(), each.ranks[0]); };
  std::stable_sort(threads.begin(), threads.end(), [&](const auto& a, const auto& b) { return order(a) < order(b); });
  return threads;
}

}  // namespace

absl::StatusOr<FoldedStacks> FoldStacks(const pb::JobSnapshot& snapshot, const std::vector<int>& chosen) {
  NDT_ASSIGN_OR_RETURN(const SnapshotRanks job, SnapshotRanks::FromSnapshot(snapshot));
  const auto is_chosen = [&](int rank) { return chosen.empty() || std::ranges::binary_search(chosen, rank); };
  Problems problems;
  FoldedStacks result{.job = snapshot.name(), .attempt = snapshot.attempt(), .threads = Fold(job, chosen, problems)};
  std::ranges::copy_if(job.ranks, std::back_inserter(result.ranks), is_chosen);
  std::ranges::copy_if(job.missing_ranks, std::back_inserter(result.missing_ranks), is_chosen);
  if (!chosen.empty() && result.ranks.empty() && result.missing_ranks.empty()) {
    return absl::NotFoundError(
        absl::StrCat("the job has no rank ", FormatNumberList(chosen), "; it has ", FormatNumberList(job.ranks)));
  }
  for (auto& [problem, ranks] : problems) result.problems.emplace_back(std::move(ranks), problem);
  for (const pb::HostSnapshot& host : snapshot.hosts()) {
    if (!host.problem().empty()) result.failed_hosts.emplace_back(host.host(), host.problem());
    result.saved |= host.saved();
  }
  return result;
}

std::vector<FoldedThread> FoldThreads(const SnapshotRanks& job) {
  Problems ignored;
  return Fold(job, {}, ignored);
}

std::vector<FoldedThread> ThreadsOfRoot(const std::vector<FoldedThread>& threads, GlobalRank rank,
                                        const std::vector<GlobalRank>& roots) {
  std::vector<FoldedThread> own;
  for (const FoldedThread& thread : threads) {
    if (thread.role > FoldedThread::kChildPython || !std::ranges::binary_search(thread.ranks, rank)) continue;
    if (thread.role != FoldedThread::kMain && !std::ranges::includes(roots, thread.ranks)) continue;
    own.push_back({thread.role,
                   {rank},
                   1,
                   thread.stack,
                   thread.name,
                   thread.state,
                   thread.blocked_in,
                   thread.holds_gil,
                   thread.collects_garbage});
  }
  return own;
}

std::vector<FoldedThread> MainThreadsBeside(const std::vector<FoldedThread>& threads,
                                            const std::vector<GlobalRank>& roots) {
  std::vector<FoldedThread> others;
  for (const FoldedThread& thread : threads) {
    if (thread.role != FoldedThread::kMain) break;
    FoldedThread& other = others.emplace_back(thread);
    std::erase_if(other.ranks, [&](GlobalRank rank) { return std::ranges::binary_search(roots, rank); });
    other.threads = other.ranks.size();
    if (other.ranks.empty()) others.pop_back();
  }
  std::stable_sort(others.begin(), others.end(), [](const auto& a, const auto& b) { return a.threads > b.threads; });
  return others;
}

}  // namespace ndtrace
