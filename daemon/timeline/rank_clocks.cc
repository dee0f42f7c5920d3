#include "daemon/timeline/rank_clocks.h"

#include <map>

#include "absl/strings/str_cat.h"
#include "base/clock.h"
#include "daemon/clock/probe_log.h"
#include "daemon/timeline/clock_links.h"
#include "daemon/timeline/ranks.h"

namespace ndtrace {
namespace {

// Probes that do this well are not worth a second pass over the digests.
constexpr int64_t kGoodProbeBoundNs = 250 * kMicrosecond;
// A bound this wide hides waits that matter.
constexpr int64_t kWideProbeBoundNs = kMillisecond;

// The ranks that share one clock. The first of these clocks is the lowest rank's.
struct HostClock {
  std::vector<int> ranks;        // Indices.
  const pb::Manifest* manifest;  // Of its parts, the one with the most probes.
  std::optional<Period> period;  // Of its GPU work, in host time.

  Period Active() const { return period.value_or(Period{manifest->begin_ns(), manifest->begin_ns()}); }
};

int64_t ToHostNs(const Timeline& timeline, const Rank& rank) {
  return timeline.capture.parts[rank.part].Entry(rank.files.instance).to_host_ns();
}

void Extend(std::optional<Period>& period, const Rank& rank, const ClockMap& map) {
  if (rank.head().last_end_ns() <= rank.head().first_start_ns()) return;
  const Period own = Period{rank.head().first_start_ns(), rank.head().last_end_ns()}.On(map);
  period = own.With(period.value_or(own));
}

std::vector<HostClock> FindHostClocks(const Timeline& timeline) {
  std::vector<HostClock> clocks;
  std::map<std::string, size_t> by_id;
  for (size_t index = 0; index < timeline.ranks.size(); ++index) {
    const Rank& rank = timeline.ranks[index];
    const pb::Manifest& manifest = timeline.capture.parts[rank.part].manifest;
    const size_t place = manifest.clock_id().empty()
                             ? clocks.size()
                             : by_id.try_emplace(manifest.clock_id(), clocks.size()).first->second;
    if (place == clocks.size()) clocks.push_back({.manifest = &manifest});
    HostClock& clock = clocks[place];
    clock.ranks.push_back(index);
    if (manifest.probes().exchanges_size() > clock.manifest->probes().exchanges_size()) clock.manifest = &manifest;
    Extend(clock.period, rank, ClockMap(ToHostNs(timeline, rank)));
  }
  return clocks;
}

std::optional<OffsetFit> ToReference(const HostClock& clock, const std::string& reference, Period period) {
  if (reference.empty()) return std::nullopt;
  if (clock.manifest->clock_id() == reference) return OffsetFit();
  if (clock.manifest->probes().reference() != reference) return std::nullopt;
  return FitProbes(clock.manifest->probes(), period);
}

// From each clock's host time to the first one's, where probes tell.
std::vector<std::optional<OffsetFit>> FitAllProbes(const std::vector<HostClock>& clocks) {
  const HostClock& home = clocks.front();
  const std::string& reference =
      home.manifest->probes().exchanges().empty() ? home.manifest->clock_id() : home.manifest->probes().reference();
  std::vector<std::optional<OffsetFit>> fits = {OffsetFit()};
  std::optional<OffsetFit> from_home = ToReference(home, reference, home.Active());
  Period needed = home.Active();
  for (size_t i = 1; i < clocks.size(); ++i) {
    std::optional<OffsetFit> fit = from_home ? ToReference(clocks[i], reference, clocks[i].Active()) : std::nullopt;
    if (fit && from_home) needed = needed.With(clocks[i].Active().On(fit->map).On(from_home->map.Inverse()));
    fits.push_back(std::move(fit));
  }
  from_home = ToReference(home, reference, needed);
  const OffsetFit to_home = from_home.value_or(OffsetFit()).Inverse();
  for (size_t i = 1; i < clocks.size(); ++i) {
    if (std::optional<OffsetFit>& fit = fits[i]) fit = fit->Then(to_home);
  }
  return fits;
}

void Warn(Timeline& timeline, const std::vector<int>& ranks, const char* before, const char* after) {
  if (!ranks.empty()) timeline.warnings.push_back(absl::StrCat(before, NameRanks(ranks), after));
}

// Sets each rank's clock by its host's probes or wall clock. Bounds leave out the ranks' own uncertainty.
void UseHostClocks(const std::vector<HostClock>& clocks, Timeline& timeline) {
  const std::vector<std::optional<OffsetFit>> fits = FitAllProbes(clocks);
  const ClockMap from_home(-ToHostNs(timeline, timeline.ranks.front()));
  std::vector<int> unanswered, contradictory, wide;
  for (size_t i = 0; i < clocks.size(); ++i) {
    const pb::Manifest& manifest = *clocks[i].manifest;
    const std::optional<OffsetFit>& fit = fits[i];
    const ClockMap to_job =
        (fit ? fit->map : ClockMap(manifest.host_to_wall_ns() - clocks[0].manifest->host_to_wall_ns())).Then(from_home);
    const bool probed = manifest.has_probes() && manifest.probes().reference() != manifest.clock_id();
    const bool usable = !probed || (fit && i != 0) || FitProbes(manifest.probes(), clocks[i].Active());
    for (const int index : clocks[i].ranks) {
      Rank& rank = timeline.ranks[index];
      rank.clock = {ClockMap(ToHostNs(timeline, rank)).Then(to_job),
                    fit ? std::optional(fit->bound_ns()) : std::nullopt,
                    i == 0 ? "same host"
                    : fit  ? "probes"
                           : "wall clock"};
      if (!usable) (manifest.probes().exchanges().empty() ? unanswered : contradictory).push_back(rank.rank);
      if (fit && fit->bound_ns() > kWideProbeBoundNs) wide.push_back(rank.rank);
    }
  }
  if (clocks.size() == 1) return;
  Warn(timeline, unanswered, "No clock probe from the host of ",
       " was answered, so matched operations stand in. Allow UDP on the daemons' peer port.");
  Warn(timeline, contradictory, "The clock probes of ",
       " contradict each other, so matched operations stand in. A clock may have jumped.");
  Warn(timeline, wide, "Probes place the clock of ",
       " no better than within a millisecond: they were slow, or went unanswered for a while.");
}

void UseOperations(const std::vector<HostClock>& clocks, Timeline& timeline) {
  std::vector<GraphClock> graph;
  std::vector<int> clock_of(timeline.ranks.size());
  bool needed = false;
  for (const HostClock& clock : clocks) {
    for (const int index : clock.ranks) clock_of[index] = graph.size();
    const Rank& first = timeline.ranks[clock.ranks.front()];
    graph.push_back(
        {clock.Active().On(ClockMap(-ToHostNs(timeline, first))).On(first.clock.to_job), first.clock.bound_ns});
    needed |= !first.clock.bound_ns || *first.clock.bound_ns > kGoodProbeBoundNs;
  }
  if (!needed) return;
  const std::vector<Correction> corrections = CorrectClocks(graph, LinkClocks(timeline, clock_of));
  std::vector<int> unconnected, contradicted;
  for (size_t index = 0; index < timeline.ranks.size(); ++index) {
    Rank& rank = timeline.ranks[index];
    const Correction& correction = corrections[clock_of[index]];
    if (correction.outcome == Correction::kNothingBetter) continue;
    rank.clock.to_job = rank.clock.to_job.Then(correction.map);
    if (correction.outcome == Correction::kBounded) {
      rank.clock.bound_ns = correction.bound_ns;
      rank.clock.source = "operations";
    } else {
      (correction.outcome == Correction::kContradicted ? contradicted : unconnected).push_back(rank.rank);
    }
  }
  Warn(timeline, unconnected, "The times of ",
       " rest on wall clocks, of unknown error: no matched operations tie them to the lowest rank both ways.");
  Warn(timeline, contradicted, "The times of ",
       " rest on wall clocks, of unknown error: no clock offset fits all their matched operations.");
}

void SetMiddleOffsets(Timeline& timeline) {
  std::optional<Period> whole;
  for (const Rank& rank : timeline.ranks) Extend(whole, rank, rank.clock.to_job);
  const int64_t middle_ns = whole ? whole->from_ns + (whole->to_ns - whole->from_ns) / 2 : 0;
  for (Rank& rank : timeline.ranks) rank.clock.middle_offset_ns = -rank.clock.to_job.Inverse().OffsetAt(middle_ns);
}

}  // namespace

absl::Status SetRankClocks(Timeline& timeline) {
  if (!timeline.options.correct_clocks) {
    for (Rank& rank : timeline.ranks) rank.clock = {ClockMap(), std::nullopt, "uncorrected"};
    return absl::OkStatus();
  }
  const std::vector<HostClock> clocks = FindHostClocks(timeline);
  UseHostClocks(clocks, timeline);
  // The tool that wrote sampled steps has moved their spans, so they say nothing of clocks.
  if (!clocks.front().manifest->sampled_steps()) UseOperations(clocks, timeline);
  const Rank& lowest = timeline.ranks.front();
  for (Rank& rank : timeline.ranks) {
    if (&rank == &lowest || !rank.clock.bound_ns) continue;
    *rank.clock.bound_ns += rank.head().clock_uncertainty_ns() + lowest.head().clock_uncertainty_ns();
  }
  SetMiddleOffsets(timeline);
  return absl::OkStatus();
}

}  // namespace ndtrace
