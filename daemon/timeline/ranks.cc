#include "daemon/timeline/ranks.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_cat.h"
#include "base/limits.h"
#include "base/parallel.h"
#include "base/status.h"
#include "base/text.h"

namespace ndtrace {
namespace {

bool IsRank(int rank) { return rank >= 0 && rank < kMaxRanks; }

// Hosts number attempts by themselves, so only the launcher's count compares across hosts.
absl::Status KeepOneAttempt(Timeline& timeline) {
  std::vector<Part>& parts = timeline.capture.parts;
  std::set<uint32_t> attempts;
  for (const Part& part : parts) attempts.insert(part.manifest.restart_count());
  if (attempts.empty()) return absl::OkStatus();
  const uint32_t chosen = timeline.options.attempt.value_or(*attempts.rbegin());
  const std::string held = FormatNumberList({attempts.begin(), attempts.end()});
  if (!attempts.contains(chosen)) {
    return absl::NotFoundError(absl::StrCat("the capture holds no attempt ", chosen, ", only ", held));
  }
  if (attempts.size() > 1 && !timeline.options.attempt) {
    timeline.warnings.push_back(
        absl::StrCat("The job restarted. This is the last of attempts ", held, "; --attempt chooses another."));
  }
  std::erase_if(parts, [&](const Part& part) { return part.manifest.restart_count() != chosen; });
  return absl::OkStatus();
}

void FillAccounts(const Part& part, Rank& rank) {
  const pb::ProcessEntry& entry = part.Entry(rank.files.instance);
  const pb::Meta& meta = rank.head().meta();
  const bool imported = !part.manifest.source().empty() && part.manifest.source() != "agent";
  rank.complete = imported || meta.end_ns() != 0;
  for (const auto* tallies : {&meta.tallies(), &entry.tallies()}) {
    for (const pb::Tally& tally : *tallies) {
      if (!pb::RecordKind_IsValid(tally.kind())) continue;
      Account& account = rank.accounts[tally.kind()];
      account.produced = std::max(account.produced, tally.produced());
      for (const auto& [cause, count] : tally.lost()) {
        if (cause == "uncounted") rank.complete = false;  // The agent lacks records, and cannot tell how many.
        if (count > 0) account.losses[cause] = std::max(account.losses[cause], count);
      }
    }
  }
  for (int kind = 0; kind < pb::RecordKind_ARRAYSIZE; ++kind) {
    Account& account = rank.accounts[kind];
    if (kind < rank.head().stored_size()) account.stored = rank.head().stored(kind);
    if (kind < meta.stored_before_size()) account.aged_out = meta.stored_before(kind);
    const uint64_t explained = account.stored + account.aged_out + account.lost();
    // While a recording goes on, the manifest may be ahead of the segments.
    if (account.produced > explained && (rank.complete || part.manifest.end_ns() != 0)) {
      account.losses["in_transit"] += account.produced - explained;
    } else {
      account.produced = explained;
    }
  }
}

absl::Status OpenRanks(Timeline& timeline) {
  std::vector<Rank> processes;
  for (size_t part = 0; part < timeline.capture.parts.size(); ++part) {
    for (const ProcessFiles& files : timeline.capture.parts[part].processes) {
      processes.push_back({.host = timeline.capture.parts[part].manifest.host(), .part = part, .files = files});
    }
  }
  std::vector<absl::StatusOr<std::vector<LazyDigest>>> digests(processes.size());
  NDT_RETURN_IF_ERROR(ParallelFor(processes.size(), [&](size_t i) {
    digests[i] = OpenDigests(processes[i].files);
    return absl::IsUnimplemented(digests[i].status()) ? digests[i].status() : absl::OkStatus();
  }));
  for (size_t i = 0; i < processes.size(); ++i) {
    if (!digests[i].ok()) {
      timeline.warnings.push_back(absl::StrCat("A process is left out: ", digests[i].status().message(), "."));
      continue;
    }
    for (LazyDigest& digest : *digests[i]) {
      Rank& rank = timeline.ranks.emplace_back(processes[i]);
      const bool is_first = &digest == &digests[i]->front();
      rank.digest = std::move(digest);
      rank.rank = digests[i]->size() == 1 && rank.process().has_rank() ? rank.process().rank() : -1;
      for (const pb::Device& device : rank.head().meta().devices()) {
        if (device.ordinal() != rank.head().device()) continue;
        rank.gpu_uuid = device.uuid();
        rank.gpu_name = device.name();
      }
      FillAccounts(timeline.capture.parts[rank.part], rank);
      // A process's accounts stand with its first GPU.
      if (!is_first) rank.accounts = {};
    }
  }
  return absl::OkStatus();
}

// Helpers of a rank, such as data loaders, inherit its variables and may initialise CUDA.
void DropBystanders(std::vector<Rank>& ranks) {
  const auto takes_part = [](const Rank& rank) {
    return rank.head().kernels() > 0 || !rank.head().meta().communicators().empty() || rank.accounts[0].lost() > 0;
  };
  std::set<int> taken;
  for (const Rank& rank : ranks) {
    if (takes_part(rank)) taken.insert(rank.rank);
  }
  if (taken.empty()) return;
  std::erase_if(ranks,
                [&](const Rank& rank) { return !takes_part(rank) && (rank.rank < 0 || taken.contains(rank.rank)); });
}

bool Owns(const Rank& rank, const pb::Communicator& communicator, bool shares_process) {
  return !shares_process || !communicator.has_device() || communicator.device() == rank.head().device();
}

std::set<uint64_t> ProcessesWithSeveralGpus(const std::vector<Rank>& ranks) {
  std::set<uint64_t> seen, several;
  for (const Rank& rank : ranks) {
    if (!seen.insert(rank.files.instance).second) several.insert(rank.files.instance);
  }
  return several;
}

void NumberRanks(std::vector<Rank>& ranks) {
  const std::set<uint64_t> shared = ProcessesWithSeveralGpus(ranks);
  // The widest communicator stands for the world, if all ranks are in it.
  absl::flat_hash_map<uint64_t, std::vector<int>> places;
  uint64_t world = 0;
  int widest = 0;
  for (size_t i = 0; i < ranks.size(); ++i) {
    for (const pb::Communicator& each : ranks[i].head().meta().communicators()) {
      if (!Owns(ranks[i], each, shared.contains(ranks[i].files.instance)) || !IsRank(each.rank())) continue;
      std::vector<int>& found = places[each.hash()];
      if (found.size() != i) continue;
      found.push_back(each.rank());
      const int size = std::max<int>(each.size(), ranks.size());
      if (found.size() == ranks.size() && size > widest) world = each.hash(), widest = size;
    }
  }
  const auto unnumbered = [](const Rank& rank) { return !IsRank(rank.rank); };
  // A lone process's communicators say nothing of the job unless it is a part of a larger one.
  const bool by_world = widest > 0 && std::ranges::any_of(ranks, unnumbered);
  int next = 0;
  for (const Rank& rank : ranks) next = std::max(next, IsRank(rank.rank) ? rank.rank + 1 : 0);
  for (size_t i = 0; i < ranks.size(); ++i) {
    ranks[i].rank_source = by_world ? "communicators" : unnumbered(ranks[i]) ? "order" : "launcher";
    if (by_world) {
      ranks[i].rank = places[world][i];
    } else if (unnumbered(ranks[i])) {
      ranks[i].rank = std::min(next++, kMaxRanks - 1);
    }
  }
  std::stable_sort(ranks.begin(), ranks.end(), [](const Rank& a, const Rank& b) { return a.rank < b.rank; });
}

void CollectGroups(Timeline& timeline) {
  const std::set<uint64_t> shared = ProcessesWithSeveralGpus(timeline.ranks);
  absl::flat_hash_map<uint64_t, int> by_hash;
  for (Rank& rank : timeline.ranks) {
    for (const pb::Communicator& each : rank.head().meta().communicators()) {
      if (!Owns(rank, each, shared.contains(rank.files.instance)) || !IsRank(each.rank())) continue;
      const auto [index, is_new] = by_hash.try_emplace(each.hash(), timeline.groups.size());
      if (is_new) timeline.groups.push_back({.hash = each.hash(), .size_known = false});
      Group& group = timeline.groups[index->second];
      const int size = std::clamp(std::max(each.size(), each.members_size()), each.rank() + 1, kMaxRanks);
      group.members.resize(std::max(size, group.size()), -1);
      group.size_known |= each.size() > 0 || !each.members().empty();
      if (group.name.empty()) group.name = each.name();
      for (int place = 0; place < std::min(each.members_size(), size); ++place) {
        if (IsRank(each.members(place))) group.members[place] = each.members(place);
      }
      group.members[each.rank()] = rank.rank;
      rank.group_of[each.id()] = index->second;
    }
  }
}

void CountTheWorld(Timeline& timeline) {
  int& world = timeline.mesh.world_size;
  for (const Rank& rank : timeline.ranks) {
    world = std::max({world, rank.rank + 1, std::min(rank.process().world_size(), kMaxRanks)});
  }
  for (const Group& group : timeline.groups) {
    world = std::max({world, group.size(), std::ranges::max(group.members) + 1});
  }
  std::vector<int> claims(world), doubled;
  for (const Rank& rank : timeline.ranks) {
    if (++claims[rank.rank] == 2) doubled.push_back(rank.rank);
  }
  for (int rank = 0; rank < world; ++rank) {
    if (claims[rank] == 0) timeline.missing_ranks.push_back(rank);
  }
  if (!timeline.missing_ranks.empty()) {
    timeline.warnings.push_back(absl::StrCat("The capture lacks ", NameRanks(timeline.missing_ranks), " of ", world,
                                             ", so waits for them count as transfer."));
  } else {
    // Before NCCL 2.27 a communicator's size is not reported, but here every rank has said which ones it is in.
    for (Group& group : timeline.groups) group.size_known = true;
  }
  if (!doubled.empty()) {
    timeline.warnings.push_back(absl::StrCat("Several processes claim ", NameRanks(doubled),
                                             ". Each is listed; give separate jobs their own NDTRACE_JOB."));
  }
}

// What an old NCCL, or another plugin in the agent's place, kept from the ledger. Null if nothing.
const char* PluginGap(const Rank& rank) {
  const pb::Process& process = rank.process();
  const auto& communicators = rank.head().meta().communicators();
  if (process.cupti_version() != 0 && rank.head().unattributed() > 0 && communicators.empty()) {
    return process.nccl_interface() == 0
               ? "NCCL reported no operations. That takes NCCL 2.23 or newer, and an NCCL_PROFILER_PLUGIN that is "
                 "neither `none` nor changed after the first CUDA call"
               : "NCCL named no communicator, as happens from 2.27 on when the site's own profiler plugin is older "
                 "than interface v4";
  }
  std::set<std::pair<uint64_t, int>> seen;
  for (const pb::Communicator& each : communicators) {
    if (process.nccl_interface() == 1 && !seen.emplace(each.hash(), each.device()).second) {
      return "NCCL 2.23 gave two communicators one hash, so their operations may be matched wrongly; 2.24 does not";
    }
  }
  return nullptr;
}

void WarnOfGaps(Timeline& timeline) {
  RankWarnings warnings;
  for (const Rank& rank : timeline.ranks) {
    const pb::DigestHead& head = rank.head();
    for (const std::string& text : head.warnings()) warnings.Add(text, rank.rank);
    for (const std::string& text : head.meta().notes()) warnings.Add(text, rank.rank);
    if (!rank.complete) {
      warnings.Add("the recording goes on or was cut off, so its last records and losses are unknown", rank.rank);
    }
    if (std::ranges::any_of(rank.accounts, [](const Account& account) { return account.lost() > 0; })) {
      warnings.Add("records were lost, so some work shows as idle time", rank.rank);
    }
    if (head.unfinished() > 0) warnings.Add("some GPU work had not finished when the recording ended", rank.rank);
    if (head.unattributed() > 0) warnings.Add("some communication kernels have no known operation", rank.rank);
    if (const char* gap = PluginGap(rank)) warnings.Add(gap, rank.rank);
    if (rank.rank_source == "order" && timeline.ranks.size() > 1) {
      warnings.Add("neither a launcher nor a communicator gives the rank, so its number is arbitrary", rank.rank);
    }
  }
  std::set<std::string> notes;
  for (const Part& part : timeline.capture.parts) {
    notes.insert(part.manifest.notes().begin(), part.manifest.notes().end());
    for (const pb::ProcessEntry& entry : part.manifest.processes()) {
      if (entry.problem().empty()) continue;
      if (entry.has_rank() && IsRank(entry.rank())) {
        warnings.Add(entry.problem(), entry.rank());
      } else {
        notes.insert(absl::StrCat("Process ", entry.pid(), " on ", part.manifest.host(), ": ", entry.problem()));
      }
    }
  }
  timeline.warnings.insert(timeline.warnings.end(), notes.begin(), notes.end());
  warnings.AppendTo(timeline.warnings);
}

}  // namespace

std::string NameRanks(std::vector<int> ranks) {
  constexpr size_t kLongestList = 80;
  const size_t count = std::set(ranks.begin(), ranks.end()).size();
  std::string list = FormatNumberList(std::move(ranks));
  if (list.size() > kLongestList) {
    list = absl::StrCat(list.substr(0, list.rfind(',', kLongestList)), ",... (", count, " in all)");
  }
  return (count == 1 ? "rank " : "ranks ") + list;
}

void RankWarnings::AppendTo(std::vector<std::string>& warnings) const {
  for (const auto& [text, ranks] : ranks_) {
    warnings.push_back(absl::StrCat("On ", NameRanks(ranks), ": ", text, text.ends_with('.') ? "" : "."));
  }
}

absl::Status CollectRanks(Timeline& timeline) {
  timeline.warnings = timeline.capture.warnings;
  NDT_RETURN_IF_ERROR(KeepOneAttempt(timeline));
  NDT_RETURN_IF_ERROR(OpenRanks(timeline));
  DropBystanders(timeline.ranks);
  NumberRanks(timeline.ranks);
  WarnOfGaps(timeline);
  if (timeline.ranks.empty()) {
    return absl::NotFoundError(absl::StrCat("the capture holds no records. ", timeline.warnings.empty()
                                                                                  ? "See `ndtrace-cli status`."
                                                                                  : timeline.warnings.front()));
  }
  CollectGroups(timeline);
  CountTheWorld(timeline);
  return absl::OkStatus();
}

}  // namespace ndtrace
