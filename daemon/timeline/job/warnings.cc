#include "daemon/timeline/job/warnings.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_cat.h"
#include "base/limits.h"
#include "base/text.h"

namespace ndtrace {
namespace {

// What an old NCCL, or another plugin in the agent's place, kept from the ledger. Empty if nothing.
std::string LedgerGap(const Rank& rank) {
  const pb::Process& process = rank.process();
  const auto& communicators = rank.head().meta().communicators();
  if (process.cupti_version() != 0 && rank.head().unattributed() > 0 && communicators.empty()) {
    if (process.nccl_interface() != 0) {
      return "NCCL named no communicator, as happens from 2.27 on when the site's own profiler plugin is older than "
             "interface v4";
    }
    return absl::StrCat(
        "NCCL reported no operations. Its profiler plugin takes NCCL 2.23 or newer, and an "
        "NCCL_PROFILER_PLUGIN that is neither `none` nor changed after the first CUDA call",
        process.nccl().problem().empty() ? "" : "; and ", process.nccl().problem());
  }
  if (process.nccl().source() == pb::NCCL_SOURCE_CALLS)
    return rank.head().unattributed() > 0 ? process.nccl().problem() : "";
  std::set<std::pair<uint64_t, int>> seen;
  for (const pb::Communicator& each : communicators) {
    if (process.nccl_interface() == 1 && !seen.emplace(each.hash(), each.device()).second) {
      return "NCCL 2.23 gave two communicators one hash, so their operations may be matched wrongly; 2.24 does not";
    }
  }
  return "";
}

}  // namespace

std::string NameRanks(const std::vector<GlobalRank>& ranks) {
  constexpr size_t kLongestList = 80;
  const size_t count = std::set(ranks.begin(), ranks.end()).size();
  std::string list = FormatNumberList({ranks.begin(), ranks.end()});
  if (list.size() > kLongestList) {
    list = absl::StrCat(list.substr(0, list.rfind(',', kLongestList)), ",... (", count, " in all)");
  }
  return (count == 1 ? "rank " : "ranks ") + list;
}

std::vector<std::string> WarningsOfGaps(const RecordedJob& job) {
  std::map<std::string, std::vector<GlobalRank>> ranks_by_text;
  size_t counts_by_source[2] = {};
  for (const Rank& rank : job.ranks) {
    const pb::DigestHead& head = rank.head();
    for (const std::string& text : head.warnings()) ranks_by_text[text].push_back(rank.rank);
    for (const std::string& text : head.meta().notes()) ranks_by_text[text].push_back(rank.rank);
    if (!rank.complete) {
      ranks_by_text["the recording goes on or was cut off, so its last records and losses are unknown"].push_back(
          rank.rank);
    }
    const uint64_t lost_stacks = rank.accounts[pb::RECORD_STACK].lost();
    if (lost_stacks > 0) ranks_by_text["some Python stacks were lost"].push_back(rank.rank);
    if (rank.lost_records() > lost_stacks) {
      ranks_by_text["records were lost, so some work shows as idle time"].push_back(rank.rank);
    }
    if (head.unfinished() > 0)
      ranks_by_text["some GPU work had not finished when the recording ended"].push_back(rank.rank);
    if (head.unattributed() > 0)
      ranks_by_text["some communication kernels have no known operation"].push_back(rank.rank);
    if (const std::string gap = LedgerGap(rank); !gap.empty()) ranks_by_text[gap].push_back(rank.rank);
    if (head.operations_without_kernel() > 0) {
      ranks_by_text
          ["some NCCL operations are one-sided or run on the copy engines. They have no kernel, so waiting "
           "in them shows as idle time or copies"]
              .push_back(rank.rank);
    }
    if (!head.meta().communicators().empty())
      ++counts_by_source[rank.process().nccl().source() == pb::NCCL_SOURCE_CALLS];
    if (rank.rank_source == "order" && job.ranks.size() > 1) {
      ranks_by_text["neither a launcher nor a communicator gives the rank, so its number is arbitrary"].push_back(
          rank.rank);
    }
  }
  std::set<std::string> notes;
  if (counts_by_source[0] > 0 && counts_by_source[1] > 0) {
    notes.insert(
        "Some ranks know their operations from NCCL's plugin and others from its wrapped calls, so those cannot "
        "be matched. Give all ranks the same agent, NCCL and NDTRACE_NCCL_SOURCE.");
  }
  for (const Part& part : job.capture.parts) {
    notes.insert(part.manifest.notes().begin(), part.manifest.notes().end());
    for (const pb::ProcessEntry& entry : part.manifest.processes()) {
      if (entry.problem().empty()) continue;
      if (entry.has_rank() && entry.rank() >= 0 && entry.rank() < kMaxRanks) {
        ranks_by_text[entry.problem()].push_back(GlobalRank{entry.rank()});
      } else {
        notes.insert(absl::StrCat("Process ", entry.pid(), " on ", part.manifest.host(), ": ", entry.problem()));
      }
    }
  }
  std::vector<std::string> warnings(notes.begin(), notes.end());
  for (const auto& [text, ranks] : ranks_by_text) {
    warnings.push_back(absl::StrCat("On ", NameRanks(ranks), ": ", text, text.ends_with('.') ? "" : "."));
  }
  return warnings;
}

}  // namespace ndtrace
