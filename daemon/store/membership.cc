#include "daemon/store/membership.h"

#include <algorithm>
#include <map>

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
};

PartPeriod PeriodOf(const pb::Manifest& manifest) {
  const auto wall = [&](int64_t host_ns) { return static_cast<double>(host_ns) + manifest.host_to_wall_ns(); };
  // The run of a cancelled job never wrote its end.
  const int64_t end_ns = std::max({manifest.begin_ns(), manifest.end_ns(), manifest.saved_ns()});
  return {&manifest, wall(manifest.begin_ns()), wall(end_ns), ClaimedRanksOf(manifest)};
}

// Whether `older` had ended before `newer` began, and cannot be another node or an earlier attempt of the same job.
bool Precedes(const PartPeriod& older, const PartPeriod& newer) {
  if (older.end_ns >= newer.begin_ns || older.manifest->restart_count() < newer.manifest->restart_count()) return false;
  if (older.manifest->restart_count() > newer.manifest->restart_count()) return true;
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
    const bool requeued =
        !period.manifest->launch().empty() && period.manifest->restart_count() < kept.back()->manifest->restart_count();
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

void KeepLatestRun(Capture& capture) {
  if (std::ranges::none_of(capture.parts, [](const Part& part) { return part.manifest.has_launch(); })) return;
  std::vector<PartPeriod> periods;
  for (const Part& part : capture.parts) {
    // A part without a manifest has a warning of its own.
    if (!part.manifest.source().empty() || part.manifest.has_launch()) periods.push_back(PeriodOf(part.manifest));
  }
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
