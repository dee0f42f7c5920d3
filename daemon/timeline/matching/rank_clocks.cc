#include "daemon/timeline/matching/rank_clocks.h"

#include <map>

#include "absl/strings/str_cat.h"
#include "base/clock.h"
#include "daemon/clock/probe_log.h"
#include "daemon/timeline/matching/clock_evidence.h"

namespace ndtrace {
namespace {

// Probes that do this well are not worth a second pass over the digests.
constexpr int64_t kGoodProbeBoundNs = 250 * kMicrosecond;
// A bound this wide hides waits that matter.
constexpr int64_t kWideProbeBoundNs = kMillisecond;

using Clocks = WithWarnings<std::vector<RankClock>>;

// The ranks that share one clock. The first of these clocks is the lowest rank's.
struct HostClock {
  std::vector<int> ranks;        // Indices.
  const pb::Manifest* manifest;  // Of its parts, the one with the most probes.
  std::optional<Period> period;  // Of its GPU work, in host time.

  Period Active() const { return period.value_or(Period{manifest->begin_ns(), manifest->begin_ns()}); }
};

int64_t ToHostNs(const RecordedJob& job, const Rank& rank) {
  return job.capture.parts[rank.part].Entry(rank.files.instance).to_host_ns();
}

void Extend(std::optional<Period>& period, const Rank& rank, const ClockMap& map) {
  if (rank.head().last_end_ns() <= rank.head().first_start_ns()) return;
  const Period own = Period{rank.head().first_start_ns(), rank.head().last_end_ns()}.On(map);
  period = own.With(period.value_or(own));
}

std::vector<HostClock> FindHostClocks(const RecordedJob& job) {
  std::vector<HostClock> hosts;
  std::map<std::string, size_t> by_id;
  for (size_t index = 0; index < job.ranks.size(); ++index) {
    const Rank& rank = job.ranks[index];
    const pb::Manifest& manifest = job.capture.parts[rank.part].manifest;
    const size_t place =
        manifest.clock_id().empty() ? hosts.size() : by_id.try_emplace(manifest.clock_id(), hosts.size()).first->second;
    if (place == hosts.size()) hosts.push_back({.manifest = &manifest});
    HostClock& clock = hosts[place];
    clock.ranks.push_back(index);
    if (manifest.probes().exchanges_size() > clock.manifest->probes().exchanges_size()) clock.manifest = &manifest;
    Extend(clock.period, rank, ClockMap(ToHostNs(job, rank)));
  }
  return hosts;
}

// In a large job a host probes its relay, and that probes the coordinator.
class ProbeChains {
 public:
  explicit ProbeChains(const std::vector<HostClock>& hosts) {
    for (const HostClock& host : hosts) by_id_.emplace(host.manifest->clock_id(), host.manifest);
    root_ = hosts.front().manifest->clock_id();
    for (int hop = 0; hop < kMostHops && by_id_.contains(root_) && !by_id_.at(root_)->probes().exchanges().empty();
         ++hop)
      root_ = by_id_.at(root_)->probes().reference();
  }

  // To the clock at which the first host's chain ends.
  std::optional<OffsetFit> ToRoot(const pb::Manifest& manifest, Period period, int hops = kMostHops) const {
    if (root_.empty() || hops == 0) return std::nullopt;
    if (manifest.clock_id() == root_) return OffsetFit();
    const std::string& reference = manifest.probes().reference();
    if (reference != root_ && (reference.empty() || !by_id_.contains(reference))) return std::nullopt;
    std::optional<OffsetFit> fit = FitProbes(manifest.probes(), period);
    if (!fit || reference == root_) return fit;
    const std::optional<OffsetFit> rest = ToRoot(*by_id_.at(reference), period.On(fit->map), hops - 1);
    return rest ? std::optional(fit->Then(*rest)) : std::nullopt;
  }

 private:
  static constexpr int kMostHops = 2;

  std::map<std::string, const pb::Manifest*> by_id_;
  std::string root_;
};

// From each clock's host time to the first one's, where probes tell.
std::vector<std::optional<OffsetFit>> FitAllProbes(const std::vector<HostClock>& hosts) {
  const HostClock& first = hosts.front();
  const ProbeChains chains(hosts);
  std::vector<std::optional<OffsetFit>> fits = {OffsetFit()};
  std::optional<OffsetFit> from_first = chains.ToRoot(*first.manifest, first.Active());
  Period needed = first.Active();
  for (size_t i = 1; i < hosts.size(); ++i) {
    std::optional<OffsetFit> fit = from_first ? chains.ToRoot(*hosts[i].manifest, hosts[i].Active()) : std::nullopt;
    if (fit && from_first) needed = needed.With(hosts[i].Active().On(fit->map).On(from_first->map.Inverse()));
    fits.push_back(std::move(fit));
  }
  from_first = chains.ToRoot(*first.manifest, needed);
  const OffsetFit to_first = from_first.value_or(OffsetFit()).Inverse();
  for (size_t i = 1; i < hosts.size(); ++i) {
    if (std::optional<OffsetFit>& fit = fits[i]) fit = fit->Then(to_first);
  }
  return fits;
}

void Warn(Clocks& clocks, const std::vector<GlobalRank>& ranks, const char* before, const char* after) {
  if (!ranks.empty()) clocks.warnings.push_back(absl::StrCat(before, NameRanks(ranks), after));
}

// Each rank's clock by its host's probes or wall clock. Bounds leave out the ranks' own uncertainty.
Clocks ClocksByProbes(const RecordedJob& job, const std::vector<HostClock>& hosts) {
  Clocks clocks{std::vector<RankClock>(job.ranks.size())};
  const std::vector<std::optional<OffsetFit>> fits = FitAllProbes(hosts);
  const ClockMap from_first(-ToHostNs(job, job.ranks.front()));
  std::vector<GlobalRank> unanswered, contradictory, wide;
  for (size_t i = 0; i < hosts.size(); ++i) {
    const pb::Manifest& manifest = *hosts[i].manifest;
    const std::optional<OffsetFit>& fit = fits[i];
    const ClockMap to_job =
        (fit ? fit->map : ClockMap(manifest.host_to_wall_ns() - hosts[0].manifest->host_to_wall_ns())).Then(from_first);
    const bool probed = manifest.has_probes() && manifest.probes().reference() != manifest.clock_id();
    const bool usable = !probed || (fit && i != 0) || FitProbes(manifest.probes(), hosts[i].Active());
    for (const int index : hosts[i].ranks) {
      const Rank& rank = job.ranks[index];
      clocks.value[index] = {ClockMap(ToHostNs(job, rank)).Then(to_job),
                             fit ? std::optional(fit->bound_ns()) : std::nullopt,
                             i == 0 ? "same host"
                             : fit  ? "probes"
                                    : "wall clock"};
      if (!usable) (manifest.probes().exchanges().empty() ? unanswered : contradictory).push_back(rank.rank);
      if (fit && fit->bound_ns() > kWideProbeBoundNs) wide.push_back(rank.rank);
    }
  }
  if (hosts.size() == 1) return clocks;
  Warn(clocks, unanswered, "No clock probe from the host of ",
       " was answered, so clocks go by matched operations. Allow UDP on the daemons' peer port.");
  Warn(clocks, contradictory, "The clock probes of ",
       " contradict each other, so clocks go by matched operations. A clock may have jumped.");
  Warn(clocks, wide, "Probes place the clock of ",
       " no better than within a millisecond: they were slow, or went unanswered for a while.");
  return clocks;
}

Clocks CorrectedByOperations(const RecordedJob& job, const std::vector<HostClock>& hosts, Clocks clocks) {
  std::vector<GraphClock> graph;
  std::vector<int> clock_of(job.ranks.size());
  bool needed = false;
  for (const HostClock& clock : hosts) {
    for (const int index : clock.ranks) clock_of[index] = graph.size();
    const Rank& first = job.ranks[clock.ranks.front()];
    graph.push_back({clock.Active().On(ClockMap(-ToHostNs(job, first))).On(clocks.value[first.index].to_job),
                     clocks.value[first.index].bound_ns});
    needed |= !clocks.value[first.index].bound_ns || *clocks.value[first.index].bound_ns > kGoodProbeBoundNs;
  }
  if (!needed) return clocks;
  const std::vector<Correction> corrections = CorrectClocks(graph, LinkClocks(job, clocks.value, clock_of));
  std::vector<GlobalRank> unconnected, contradicted;
  for (size_t index = 0; index < job.ranks.size(); ++index) {
    RankClock& clock = clocks.value[index];
    const Correction& correction = corrections[clock_of[index]];
    if (correction.outcome == Correction::kNothingBetter) continue;
    clock.to_job = clock.to_job.Then(correction.map);
    if (correction.outcome == Correction::kBounded) {
      clock.bound_ns = correction.bound_ns;
      clock.source = "operations";
    } else {
      (correction.outcome == Correction::kContradicted ? contradicted : unconnected).push_back(job.ranks[index].rank);
    }
  }
  Warn(clocks, unconnected, "The times of ",
       " rest on wall clocks, of unknown error: no matched operations tie them to the lowest rank both ways.");
  Warn(clocks, contradicted, "The times of ",
       " rest on wall clocks, of unknown error: no clock offset fits all their matched operations.");
  return clocks;
}

}  // namespace

Clocks AlignClocks(const RecordedJob& job) {
  if (!job.options.correct_clocks) return {std::vector(job.ranks.size(), RankClock{.source = "uncorrected"})};
  const std::vector<HostClock> hosts = FindHostClocks(job);
  Clocks clocks = ClocksByProbes(job, hosts);
  // Operations that have been moved in time say nothing of clocks.
  if (job.capabilities.continuous_time) clocks = CorrectedByOperations(job, hosts, std::move(clocks));
  std::optional<Period> whole;
  for (const Rank& rank : job.ranks) Extend(whole, rank, clocks.value[rank.index].to_job);
  const int64_t middle_ns = whole ? whole->from_ns + (whole->to_ns - whole->from_ns) / 2 : 0;
  for (const Rank& rank : job.ranks) {
    RankClock& clock = clocks.value[rank.index];
    clock.middle_offset_ns = -clock.to_job.Inverse().OffsetAt(middle_ns);
    if (rank.index == 0 || !clock.bound_ns) continue;
    *clock.bound_ns += rank.head().clock_uncertainty_ns() + job.ranks.front().head().clock_uncertainty_ns();
  }
  return clocks;
}

}  // namespace ndtrace
