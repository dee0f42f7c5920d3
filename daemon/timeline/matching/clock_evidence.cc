#include "daemon/timeline/matching/clock_evidence.h"

#include <algorithm>
#include <array>

#include "base/clock.h"
#include "base/parallel.h"
#include "daemon/timeline/matching/collective_key.h"

namespace ndtrace {
namespace {

constexpr size_t kObservationsInAll = 1 << 20;
constexpr size_t kFewestObservationsOfRank = 64;
constexpr size_t kFewestObservationsOfChannel = 4;
// Old traces round to microseconds, and a GPU's clock is mapped to its host's within a few more.
constexpr int64_t kKernelTimeSlackNs = 3 * kMicrosecond;

// One rank's record of an operation.
struct Observation {
  uint64_t id;
  int64_t start_ns;
  int64_t end_ns;
  uint32_t bytes;  // The low half.
  int index;
  bool needed;  // Ranks that depend cannot end before this one has started.
  bool depends;
  bool ends_together;  // All ranks end at about the same time.
};

// By group: whether it has ranks on more than one clock.
std::vector<bool> SpansClocks(const RecordedJob& job, const std::vector<int>& clock_of) {
  std::vector<int> seen(job.groups.size(), -1);
  std::vector<bool> spans(job.groups.size());
  for (size_t index = 0; index < job.ranks.size(); ++index) {
    for (const auto& [communicator, group] : job.ranks[index].group_of) {
      if (seen[group] >= 0 && seen[group] != clock_of[index]) spans[group] = true;
      seen[group] = clock_of[index];
    }
  }
  return spans;
}

Observation ObservationOf(int index, const SpanOperation& operation, const Span& span, const CollectiveKey& key) {
  const bool all_to_all = operation.function == pb::FUNCTION_ALL_TO_ALL;
  const bool symmetric = NeedsEveryRank(operation.function);
  return {.id = key.id(),
          .start_ns = span.start_ns,
          .end_ns = span.end_ns(),
          .bytes = static_cast<uint32_t>(all_to_all ? 0 : operation.bytes),
          .index = index,
          .needed = symmetric || key.is_source || operation.function == pb::FUNCTION_REDUCE,
          .depends = key.depends,
          .ends_together = symmetric || all_to_all};
}

// Of each series, the operations with the lowest ids: these are spread evenly in time, and all ranks choose the same.
std::vector<Observation> SampleObservations(const RecordedJob& job, const Rank& rank, const RankClock& clock,
                                            const std::vector<bool>& wanted) {
  const size_t budget = std::max(kFewestObservationsOfRank, kObservationsInAll / job.ranks.size());
  const auto keep_lowest = [](std::vector<Observation>& all, size_t count) {
    if (count >= all.size()) return;
    std::ranges::nth_element(all, all.begin() + count, {}, &Observation::id);
    all.resize(count);
  };
  absl::flat_hash_map<uint64_t, std::vector<Observation>> by_series;
  CollectiveKeyMaker keys(job, rank);
  for (DigestWindow window(rank.digest.shortest(), ClockMap(), DigestWindow::kOperations); !window.at_end();) {
    if (!window.Fill(1).ok()) return {};  // Timeline::Build warns of it.
    const Digest digest = window.Take(window.rows().spans.size());
    for (const SpanOperation& operation : digest.operations) {
      const CollectiveKey* key = keys.Of(operation);
      if (key == nullptr || !wanted[key->group]) continue;
      const Span& span = digest.spans[operation.span];
      if (!span.has(Span::kUnfinished))
        by_series[key->series].push_back(ObservationOf(rank.index, operation, span, *key));
    }
    for (auto& [series, all] : by_series) {
      const size_t count = std::max(kFewestObservationsOfChannel, budget / by_series.size());
      if (window.at_end() || all.size() > 2 * count) keep_lowest(all, count);
    }
  }
  std::vector<Observation> observations;
  for (const auto& [series, all] : by_series) observations.insert(observations.end(), all.begin(), all.end());
  for (Observation& observation : observations) {
    observation.start_ns = clock.to_job(observation.start_ns);
    observation.end_ns = clock.to_job(observation.end_ns);
  }
  return observations;
}

std::vector<Observation> SortedByOperation(std::vector<std::vector<Observation>> by_rank) {
  size_t count = 0;
  for (const std::vector<Observation>& own : by_rank) count += own.size();
  std::vector<Observation> all;
  all.reserve(count);
  for (std::vector<Observation>& own : by_rank) std::ranges::copy(std::exchange(own, {}), std::back_inserter(all));
  const auto order = [](const Observation& s) { return std::pair(s.id, s.index); };
  const std::array halves = {std::span(all).first(count / 2), std::span(all).subspan(count / 2)};
  std::ranges::nth_element(all, all.begin() + count / 2, {}, order);
  ParallelFor(halves.size(), [&](size_t half) {
    std::ranges::sort(halves[half], {}, order);
    return absl::OkStatus();
  }).IgnoreError();
  return all;
}

// Sizes that differ, or a rank that is there twice, show that these are not one operation.
bool IsOneOperation(const RecordedJob& job, std::span<const Observation> collective) {
  return std::ranges::adjacent_find(collective, [&](const Observation& a, const Observation& b) {
           return a.bytes != b.bytes || job.ranks[a.index].rank == job.ranks[b.index].rank;
         }) == collective.end();
}

// The root or sender if there is one, else the lowest rank. Pairing only with it keeps the links few.
const Observation& ReferenceOf(std::span<const Observation> collective) {
  const auto source = std::ranges::find_if(collective, [](const Observation& s) { return s.needed && !s.depends; });
  const auto sink = std::ranges::find_if(collective, [](const Observation& s) { return s.needed && s.depends; });
  return sink != collective.end() ? *sink : source != collective.end() ? *source : collective.front();
}

void AddEvidence(const RecordedJob& job, const Observation& from, const Observation& to, OffsetEvidence& evidence) {
  const int64_t slack_ns = kKernelTimeSlackNs + job.ranks[from.index].head().clock_uncertainty_ns() +
                           job.ranks[to.index].head().clock_uncertainty_ns();
  if (from.needed && to.depends) evidence.at_most.push_back({from.start_ns, to.end_ns - from.start_ns + slack_ns});
  if (to.needed && from.depends) evidence.at_least.push_back({from.end_ns, to.start_ns - from.end_ns - slack_ns});
  if (from.ends_together) evidence.near.push_back({from.end_ns, to.end_ns - from.end_ns});
}

}  // namespace

std::vector<ClockLink> LinkClocks(const RecordedJob& job, std::span<const RankClock> clocks,
                                  const std::vector<int>& clock_of) {
  const std::vector<bool> wanted = SpansClocks(job, clock_of);
  if (std::find(wanted.begin(), wanted.end(), true) == wanted.end()) return {};
  std::vector<std::vector<Observation>> by_rank(job.ranks.size());
  ParallelFor(job.ranks.size(), [&](size_t index) {
    by_rank[index] = SampleObservations(job, job.ranks[index], clocks[index], wanted);
    return absl::OkStatus();
  }).IgnoreError();
  const std::vector<Observation> all = SortedByOperation(std::move(by_rank));

  std::vector<ClockLink> links;
  absl::flat_hash_map<std::pair<int, int>, size_t> link_of;
  for (auto begin = all.begin(), end = begin; begin != all.end(); begin = end) {
    while (end != all.end() && end->id == begin->id) ++end;
    const std::span<const Observation> collective(begin, end);
    if (!IsOneOperation(job, collective)) continue;
    const Observation& reference = ReferenceOf(collective);
    for (const Observation& other : collective) {
      if (clock_of[other.index] == clock_of[reference.index]) continue;
      const bool outwards = clock_of[reference.index] > clock_of[other.index];
      const Observation& from = outwards ? reference : other;
      const Observation& to = outwards ? other : reference;
      const auto [place, added] = link_of.try_emplace({clock_of[from.index], clock_of[to.index]}, links.size());
      if (added) links.push_back({clock_of[from.index], clock_of[to.index]});
      AddEvidence(job, from, to, links[place->second].evidence);
    }
  }
  return links;
}

}  // namespace ndtrace
