#include "daemon/store/membership.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "base/clock.h"
#include "base/text.h"

namespace ndtrace {
namespace {

// More than the wall clocks of one cluster are taken to differ by.
constexpr double kWallClockSlackNs = 300.0 * kSecond;

// When a part was written, and for whom. Times are doubles so that no manifest can overflow them.
struct PartPeriod {
  const pb::Manifest* manifest;
  double begin_ns;
  double end_ns;
  ClaimedRanks claimed;
  uint32_t attempt = 0;
};

PartPeriod PeriodOf(const pb::Manifest& manifest) {
  const auto wall = [&](int64_t host_ns) { return static_cast<double>(host_ns) + manifest.host_to_wall_ns(); };
  // The run of a cancelled job never wrote its end.
  const int64_t end_ns = std::max({manifest.begin_ns(), manifest.end_ns(), manifest.saved_ns()});
  return {&manifest, wall(manifest.begin_ns()), wall(end_ns), ClaimedRanksOf(manifest)};
}

// Parts that were written during one attempt of a job.
class ConcurrentParts {
 public:
  // `period` began no earlier than those that were added.
  bool Admits(const PartPeriod& period) const {
    const pb::Manifest& manifest = *period.manifest;
    if (manifest.recording() != 0 && recordings_.contains(manifest.recording())) return true;
    const auto count = restart_counts_.find(manifest.clock_id());
    if (count != restart_counts_.end() && count->second != manifest.restart_count()) return false;
    return period.begin_ns <= end_ns_ && period.claimed.world_size == claimed_.world_size &&
           std::ranges::none_of(period.claimed.ranks, [&](int rank) { return claimed_.ranks.contains(rank); });
  }

  void Add(PartPeriod& period) {
    end_ns_ = periods_.empty() ? period.end_ns : std::max(end_ns_, period.end_ns);
    periods_.push_back(&period);
    recordings_.insert(period.manifest->recording());
    if (!period.manifest->clock_id().empty()) {
      restart_counts_[period.manifest->clock_id()] = period.manifest->restart_count();
    }
    claimed_.world_size = period.claimed.world_size;
    claimed_.ranks.insert(period.claimed.ranks.begin(), period.claimed.ranks.end());
  }

  // `previous` is the launch's attempt before, if any, and has been numbered.
  void Number(const ConcurrentParts* previous) {
    for (const PartPeriod* period : periods_) attempt_ = std::max(attempt_, period->manifest->restart_count());
    const auto has_risen = [&](const auto& count) {
      const auto before = previous->restart_counts_.find(count.first);
      return before != previous->restart_counts_.end() && count.second > before->second;
    };
    if (previous != nullptr && std::ranges::any_of(restart_counts_, has_risen)) {
      attempt_ = std::max(attempt_, previous->attempt_ + 1);
    }
    for (PartPeriod* period : periods_) period->attempt = attempt_;
  }

 private:
  std::vector<PartPeriod*> periods_;
  std::set<uint64_t> recordings_;
  std::map<std::string, uint32_t> restart_counts_;  // By node, which its clock tells.
  ClaimedRanks claimed_;
  double end_ns_ = 0;
  uint32_t attempt_ = 0;
};

void NumberAttempts(std::vector<PartPeriod>& periods) {
  std::vector<PartPeriod*> oldest_first;
  oldest_first.reserve(periods.size());
  for (PartPeriod& period : periods) oldest_first.push_back(&period);
  std::ranges::stable_sort(oldest_first, {}, &PartPeriod::begin_ns);
  std::map<std::string, std::vector<ConcurrentParts>> by_launch;
  for (PartPeriod* period : oldest_first) {
    std::vector<ConcurrentParts>& attempts = by_launch[period->manifest->launch()];
    if (attempts.empty() || !attempts.back().Admits(*period)) attempts.emplace_back();
    attempts.back().Add(*period);
  }
  for (auto& [launch, attempts] : by_launch) {
    for (size_t i = 0; i < attempts.size(); ++i) attempts[i].Number(i > 0 ? &attempts[i - 1] : nullptr);
  }
}

// Whether `older` had ended before `newer` began, and cannot be another node or an earlier attempt of the same job.
bool Precedes(const PartPeriod& older, const PartPeriod& newer) {
  if (older.end_ns >= newer.begin_ns || older.attempt < newer.attempt) return false;
  if (older.attempt > newer.attempt) return true;
  if (older.claimed.world_size != newer.claimed.world_size) return true;
  if (older.claimed.ranks.empty()) return older.manifest->clock_id() == newer.manifest->clock_id();
  return std::ranges::any_of(older.claimed.ranks, [&](int rank) { return newer.claimed.ranks.contains(rank); });
}

// `periods` are the newest first, and so is the result.
std::vector<const PartPeriod*> LatestRun(const std::vector<PartPeriod>& periods) {
  const PartPeriod& newest = periods.front();
  std::vector<const PartPeriod*> kept = {&newest};
  for (size_t i = 1; i < periods.size(); ++i) {
    const PartPeriod& period = periods[i];
    if (period.manifest->launch() != newest.manifest->launch()) continue;
    // A requeued job comes back after any time.
    const bool requeued = !period.manifest->launch().empty() && period.attempt < kept.back()->attempt;
    const bool long_before = !requeued && period.end_ns + kWallClockSlackNs < kept.back()->begin_ns;
    if (long_before || std::ranges::any_of(kept, [&](const PartPeriod* newer) { return Precedes(period, *newer); })) {
      // The earlier run begins here. One of its nodes may have seemed to fill a gap in the latest.
      std::erase_if(kept, [&](const PartPeriod* each) {
        return each != &newest && each->end_ns < newest.begin_ns &&
               each->begin_ns - period.begin_ns < newest.begin_ns - each->begin_ns;
      });
      break;
    }
    kept.push_back(&period);
  }
  return kept;
}

}  // namespace

ClaimedRanks ClaimedRanksOf(const pb::Manifest& manifest) {
  ClaimedRanks claimed;
  for (const pb::ProcessEntry& entry : manifest.processes()) {
    if (entry.world_size() > claimed.world_size) claimed = {entry.world_size()};
    if (entry.world_size() == claimed.world_size && entry.has_rank()) claimed.ranks.insert(entry.rank());
  }
  return claimed;
}

std::vector<uint32_t> AttemptsOfParts(const std::vector<Part>& parts) {
  std::vector<PartPeriod> periods;
  periods.reserve(parts.size());
  for (const Part& part : parts) periods.push_back(PeriodOf(part.manifest));
  NumberAttempts(periods);
  std::vector<uint32_t> attempts(parts.size());
  std::ranges::transform(periods, attempts.begin(), &PartPeriod::attempt);
  return attempts;
}

void DropCopies(Capture& capture) {
  const auto fullness = [&](size_t index) {
    const Part& part = capture.parts[index];
    uint64_t bytes = 0;
    for (const ProcessFiles& files : part.processes) bytes += files.segment_bytes;
    return std::tuple(part.manifest.part() != 0, part.processes.size(), part.manifest.saved_ns(), bytes);
  };
  std::vector<size_t> fullest_first(capture.parts.size());
  std::iota(fullest_first.begin(), fullest_first.end(), 0);
  std::ranges::stable_sort(fullest_first, std::greater(), fullness);
  std::set<std::pair<uint64_t, std::string>> ids;
  std::set<uint64_t> instances;
  std::set<size_t> copies;
  for (const size_t index : fullest_first) {
    const Part& part = capture.parts[index];
    const auto is_known = [&](const ProcessFiles& files) { return instances.contains(files.instance); };
    // A copy whose manifest is damaged is told by its processes.
    if (part.manifest.part() != 0 ? !ids.emplace(part.manifest.part(), part.manifest.host()).second
                                  : !part.processes.empty() && std::ranges::all_of(part.processes, is_known)) {
      copies.insert(index);
    }
    for (const ProcessFiles& files : part.processes) instances.insert(files.instance);
  }
  if (copies.empty()) return;
  std::vector<Part> parts = std::exchange(capture.parts, {});
  std::vector<std::string> names;
  for (size_t index = 0; index < parts.size(); ++index) {
    if (copies.contains(index)) {
      names.push_back(parts[index].folder.filename());
    } else {
      capture.parts.push_back(std::move(parts[index]));
    }
  }
  capture.warnings.push_back(absl::StrCat("Left out, as being a copy of another part: ", ListSome(names, 4), "."));
}

void KeepLatestRun(Capture& capture) {
  if (std::ranges::none_of(capture.parts, [](const Part& part) { return part.manifest.has_launch(); })) return;
  std::vector<PartPeriod> periods;
  for (const Part& part : capture.parts) {
    // A part without a manifest has a warning of its own.
    if (!part.manifest.source().empty() || part.manifest.has_launch()) periods.push_back(PeriodOf(part.manifest));
  }
  NumberAttempts(periods);
  std::ranges::stable_sort(periods, std::greater(), &PartPeriod::begin_ns);
  std::set<const pb::Manifest*> others;
  for (const PartPeriod& period : periods) others.insert(period.manifest);
  for (const PartPeriod* period : LatestRun(periods)) others.erase(period->manifest);
  if (others.empty()) return;

  std::vector<Part> kept;
  std::vector<std::string> names;
  for (Part& part : capture.parts) {
    if (others.contains(&part.manifest)) {
      names.push_back(part.folder.filename());
    } else {
      kept.push_back(std::move(part));
    }
  }
  capture.parts = std::move(kept);
  if (std::ranges::none_of(capture.parts, [](const Part& part) { return part.manifest.has_roster(); })) {
    capture.roster.Clear();
  }
  capture.warnings.push_back(absl::StrCat("This is the folder's latest run. Left out, as being of another: ",
                                          ListSome(names, 4), ". To read those, move them to a folder of their own."));
}

void NameMissingHosts(Capture& capture) {
  std::set<uint32_t> present;
  for (const Part& part : capture.parts) {
    if (part.manifest.has_roster()) present.insert(part.manifest.place());
    if (part.manifest.partial()) capture.missing_hosts.push_back(part.manifest.host());
  }
  std::map<std::string, std::vector<std::string>> absent;
  for (int place = 0; place < capture.roster.entries_size(); ++place) {
    const pb::Roster::Entry& entry = capture.roster.entries(place);
    if (present.contains(place)) continue;
    (entry.absence().empty() ? capture.missing_hosts : absent[entry.absence()]).push_back(entry.host());
  }
  const auto name = [](const std::vector<std::string>& hosts) {
    return (hosts.size() == 1 ? "host " : "hosts ") + ListSome(hosts);
  };
  for (const auto& [why, hosts] : absent) {
    capture.warnings.push_back(absl::StrCat("The recording began without ", name(hosts), ": ", why, "."));
  }
  if (capture.missing_hosts.empty()) return;
  capture.warnings.push_back(absl::StrCat("The records of ", name(capture.missing_hosts),
                                          " have not arrived. `ndtrace-cli fetch -o` with this folder tries again."));
}

}  // namespace ndtrace
