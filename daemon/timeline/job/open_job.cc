#include "daemon/timeline/job/open_job.h"

#include <algorithm>
#include <map>
#include <set>

#include "absl/strings/str_cat.h"
#include "base/limits.h"
#include "base/parallel.h"
#include "base/status.h"
#include "base/text.h"
#include "daemon/store/membership.h"
#include "daemon/store/rank_numbers.h"
#include "daemon/store/wild_times.h"

namespace ndtrace {
namespace {

bool IsRank(int rank) { return rank >= 0 && rank < kMaxRanks; }

absl::StatusOr<Capture> OneAttemptOf(Capture capture, std::optional<uint32_t> attempt) {
  const std::vector<uint32_t> attempt_of_part = AttemptsOfParts(capture.parts);
  const std::set<uint32_t> attempts(attempt_of_part.begin(), attempt_of_part.end());
  if (attempts.empty()) return capture;
  const uint32_t chosen = attempt.value_or(*attempts.rbegin());
  const std::string held = FormatNumberList({attempts.begin(), attempts.end()});
  if (!attempts.contains(chosen)) {
    return absl::NotFoundError(absl::StrCat("the capture holds no attempt ", chosen, ", only ", held));
  }
  if (attempts.size() > 1 && !attempt) {
    capture.warnings.push_back(
        absl::StrCat("The job restarted. This is the last of attempts ", held, "; --attempt chooses another."));
  }
  std::vector<Part> parts = std::exchange(capture.parts, {});
  for (size_t i = 0; i < parts.size(); ++i) {
    if (attempt_of_part[i] == chosen) capture.parts.push_back(std::move(parts[i]));
  }
  return capture;
}

void FillAccounts(const Part& part, Rank& rank) {
  const pb::ProcessEntry& entry = part.Entry(rank.files.instance);
  const pb::Meta& meta = rank.head().meta();
  rank.complete = !CapabilitiesOf(part.manifest).counts_losses || meta.end_ns() != 0;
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
  if (const uint64_t wild = rank.head().wild_activities(); wild > 0) {
    rank.accounts[pb::RECORD_ACTIVITY].losses[kNoUsableTime] += wild;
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

// Adds the patterns that the digests were made with to `names`.
absl::StatusOr<WithWarnings<std::vector<Rank>>> OpenRanks(const Capture& capture, CommunicationNames& names) {
  std::vector<Rank> processes;
  for (size_t part = 0; part < capture.parts.size(); ++part) {
    for (const ProcessFiles& files : capture.parts[part].processes) {
      processes.push_back({.host = capture.parts[part].manifest.host(), .part = part, .files = files});
    }
  }
  std::vector<absl::StatusOr<std::vector<LazyDigest>>> digests(processes.size());
  const auto open = [&](size_t i) {
    digests[i] = OpenDigestFile(processes[i].files);
    return absl::OkStatus();
  };
  NDT_RETURN_IF_ERROR(ParallelFor(processes.size(), open, /*waits_for_disk=*/true));
  for (const auto& stored : digests) AddStoredPatterns(stored, names);
  NDT_RETURN_IF_ERROR(ParallelFor(processes.size(), [&](size_t i) {
    if (NeedsDigesting(digests[i], processes[i].files)) digests[i] = DigestInMemory(processes[i].files, names);
    return absl::IsUnimplemented(digests[i].status()) ? digests[i].status() : absl::OkStatus();
  }));
  WithWarnings<std::vector<Rank>> ranks;
  for (size_t i = 0; i < processes.size(); ++i) {
    if (!digests[i].ok()) {
      ranks.warnings.push_back(absl::StrCat("A process is left out: ", digests[i].status().message(), "."));
      continue;
    }
    for (LazyDigest& digest : *digests[i]) {
      Rank& rank = ranks.value.emplace_back(processes[i]);
      const bool is_first = &digest == &digests[i]->front();
      rank.digest = std::move(digest);
      rank.rank = digests[i]->size() == 1 && rank.process().has_rank() ? GlobalRank{rank.process().rank()} : kNoRank;
      for (const pb::Device& device : rank.head().meta().devices()) {
        if (device.ordinal() != rank.head().device()) continue;
        rank.gpu_uuid = device.uuid();
        rank.gpu_name = device.name();
      }
      FillAccounts(capture.parts[rank.part], rank);
      // A process's accounts stand with its first GPU.
      if (!is_first) rank.accounts = {};
    }
  }
  return ranks;
}

// Helpers of a rank, such as data loaders, inherit its variables and may initialise CUDA.
std::vector<Rank> WithoutIdleHelpers(std::vector<Rank> ranks) {
  const auto takes_part = [](const Rank& rank) {
    return rank.head().kernels() > 0 || !rank.head().meta().communicators().empty() || rank.accounts[0].lost() > 0;
  };
  std::set<int> taken;
  for (const Rank& rank : ranks) {
    if (takes_part(rank)) taken.insert(rank.rank);
  }
  if (taken.empty()) return ranks;
  std::erase_if(ranks,
                [&](const Rank& rank) { return !takes_part(rank) && (rank.rank < 0 || taken.contains(rank.rank)); });
  return ranks;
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

std::vector<Rank> Numbered(std::vector<Rank> ranks) {
  std::map<uint64_t, int> gpus, gpus_seen;
  for (const Rank& rank : ranks) ++gpus[rank.files.instance];
  const std::set<uint64_t> shared = ProcessesWithSeveralGpus(ranks);
  std::vector<RankEvidence> evidence;
  for (const Rank& rank : ranks) {
    const uint64_t instance = rank.files.instance;
    RankEvidence& own = evidence.emplace_back(RankEvidence{.gpu = gpus_seen[instance]++, .gpus = gpus[instance]});
    if (rank.process().has_rank()) own.launcher_rank = rank.process().rank();
    for (const pb::Communicator& each : rank.head().meta().communicators()) {
      if (Owns(rank, each, shared.contains(instance))) own.communicators.push_back(&each);
    }
  }
  const std::vector<NumberedRank> numbers = NumberRanks(evidence);
  for (size_t i = 0; i < ranks.size(); ++i) {
    ranks[i].rank = numbers[i].rank;
    ranks[i].rank_source = numbers[i].source;
  }
  std::stable_sort(ranks.begin(), ranks.end(), [](const Rank& a, const Rank& b) { return a.rank < b.rank; });
  for (size_t i = 0; i < ranks.size(); ++i) ranks[i].index = i;
  return ranks;
}

// Also gives each rank its `group_of`.
std::vector<Group> JoinCommunicators(std::vector<Rank>& ranks) {
  std::vector<Group> groups;
  const std::set<uint64_t> shared = ProcessesWithSeveralGpus(ranks);
  absl::flat_hash_map<uint64_t, int> by_hash;
  for (Rank& rank : ranks) {
    for (const pb::Communicator& each : rank.head().meta().communicators()) {
      if (!Owns(rank, each, shared.contains(rank.files.instance)) || !IsRank(each.rank())) continue;
      const auto [index, is_new] = by_hash.try_emplace(each.hash(), groups.size());
      if (is_new) groups.push_back({.hash = each.hash(), .size_known = false});
      Group& group = groups[index->second];
      const int size = std::clamp(std::max(each.size(), each.members_size()), each.rank() + 1, kMaxRanks);
      group.members.resize(std::max(size, group.size()), kNoRank);
      group.size_known |= each.size() > 0 || !each.members().empty();
      if (group.name.empty()) group.name = each.name();
      for (int place = 0; place < std::min(each.members_size(), size); ++place) {
        if (IsRank(each.members(place))) group.members[place] = GlobalRank{each.members(place)};
      }
      group.members[each.rank()] = rank.rank;
      rank.group_of[each.id()] = index->second;
    }
  }
  return groups;
}

int WorldSizeOf(const RecordedJob& job) {
  int world = 1;
  for (const Rank& rank : job.ranks) {
    world = std::max({world, rank.rank + 1, std::min(rank.process().world_size(), kMaxRanks)});
  }
  for (const Group& group : job.groups) world = std::max({world, group.size(), std::ranges::max(group.members) + 1});
  return world;
}

}  // namespace

absl::StatusOr<WithWarnings<RecordedJob>> OpenJob(Capture capture, const TimelineOptions& options) {
  RecordedJob job{.options = options, .communication_names = CommunicationNames::FromEnvironment()};
  NDT_ASSIGN_OR_RETURN(job.capture, OneAttemptOf(std::move(capture), options.attempt));
  NDT_ASSIGN_OR_RETURN(WithWarnings<std::vector<Rank>> opened, OpenRanks(job.capture, job.communication_names));
  job.ranks = Numbered(WithoutIdleHelpers(std::move(opened.value)));
  std::vector<std::string> warnings = job.capture.warnings;
  std::ranges::move(opened.warnings, std::back_inserter(warnings));
  std::ranges::move(WarningsOfGaps(job), std::back_inserter(warnings));
  if (job.ranks.empty()) {
    return absl::NotFoundError("the capture holds no records. " +
                               (warnings.empty() ? "See `ndtrace-cli status`." : warnings.front()));
  }
  job.capabilities = CapabilitiesOf(job.capture.parts.front().manifest);
  job.groups = JoinCommunicators(job.ranks);
  job.world_size = WorldSizeOf(job);

  if (const std::vector<GlobalRank> missing = job.MissingRanks(job.world_size); !missing.empty()) {
    warnings.push_back(absl::StrCat("The capture lacks ", NameRanks(missing), " of ", job.world_size,
                                    ", so waits for them count as transfer."));
  } else {
    // Before NCCL 2.27 a communicator's size is not reported, but here every rank has said which ones it is in.
    for (Group& group : job.groups) group.size_known = true;
  }
  std::vector<GlobalRank> doubled;
  for (size_t i = 1; i < job.ranks.size(); ++i) {
    if (job.ranks[i].rank == job.ranks[i - 1].rank) doubled.push_back(job.ranks[i].rank);
  }
  if (!doubled.empty()) {
    warnings.push_back(absl::StrCat("Several processes claim ", NameRanks(doubled),
                                    ". Each is listed; give separate jobs their own NDTRACE_JOB."));
  }
  return WithWarnings<RecordedJob>{std::move(job), std::move(warnings)};
}

}  // namespace ndtrace
