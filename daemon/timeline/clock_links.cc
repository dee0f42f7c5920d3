#include "daemon/timeline/clock_links.h"

#include <algorithm>
#include <mutex>

#include "base/clock.h"
#include "base/parallel.h"
#include "daemon/timeline/match_table.h"

namespace ndtrace {
namespace {

constexpr size_t kSightingsInAll = 1 << 20;
constexpr size_t kFewestSightingsOfRank = 64;
constexpr size_t kFewestSightingsOfChannel = 4;
// Old traces round to microseconds, and a GPU's clock is mapped to its host's within a few more.
constexpr int64_t kKernelTimeSlackNs = 3 * kMicrosecond;

// One rank's record of an operation.
struct Sighting {
  uint64_t id;
  int64_t start_ns;
  int64_t end_ns;
  uint32_t bytes;  // The low half.
  int index;
  bool needed;  // Those that depend cannot end before this one has started.
  bool depends;
  bool ends_together;
};

// By group: whether it has ranks on more than one clock.
std::vector<bool> SpansClocks(const Timeline& timeline, const std::vector<int>& clock_of) {
  std::vector<int> seen(timeline.groups.size(), -1);
  std::vector<bool> spans(timeline.groups.size());
  for (size_t index = 0; index < timeline.ranks.size(); ++index) {
    for (const auto& [communicator, group] : timeline.ranks[index].group_of) {
      if (seen[group] >= 0 && seen[group] != clock_of[index]) spans[group] = true;
      seen[group] = clock_of[index];
    }
  }
  return spans;
}

Sighting SightingOf(int index, const SpanOperation& operation, const Span& span, const MeetingKey& key) {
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

// Of each channel, the operations with the lowest ids: these are spread evenly in time, and all ranks choose the same.
std::vector<Sighting> SightingsOf(const Timeline& timeline, int index, const std::vector<bool>& wanted) {
  const Rank& rank = timeline.ranks[index];
  const size_t budget = std::max(kFewestSightingsOfRank, kSightingsInAll / timeline.ranks.size());
  const auto keep_lowest = [](std::vector<Sighting>& all, size_t count) {
    if (count >= all.size()) return;
    std::ranges::nth_element(all, all.begin() + count, {}, &Sighting::id);
    all.resize(count);
  };
  absl::flat_hash_map<uint64_t, std::vector<Sighting>> channels;
  MeetingKeys keys(timeline, rank);
  for (DigestWindow window(rank.digest, ClockMap(), DigestWindow::kOperations); !window.at_end();) {
    if (!window.Fill(1).ok()) return {};  // Timeline::Build warns of it.
    const Digest digest = window.Take(window.rows().spans.size());
    for (const SpanOperation& operation : digest.operations) {
      const MeetingKey* key = keys.Of(operation);
      if (key == nullptr || !wanted[key->group]) continue;
      const Span& span = digest.spans[operation.span];
      if (!span.has(Span::kUnfinished)) channels[key->channel].push_back(SightingOf(index, operation, span, *key));
    }
    for (auto& [channel, all] : channels) {
      const size_t count = std::max(kFewestSightingsOfChannel, budget / channels.size());
      if (window.at_end() || all.size() > 2 * count) keep_lowest(all, count);
    }
  }
  std::vector<Sighting> sightings;
  for (const auto& [channel, all] : channels) sightings.insert(sightings.end(), all.begin(), all.end());
  for (Sighting& sighting : sightings) {
    sighting.start_ns = rank.clock.to_job(sighting.start_ns);
    sighting.end_ns = rank.clock.to_job(sighting.end_ns);
  }
  return sightings;
}

// Sizes that differ, or a rank that is there twice, show that these are not one operation.
bool IsOneOperation(const Timeline& timeline, std::span<const Sighting> meeting) {
  return std::ranges::adjacent_find(meeting, [&](const Sighting& a, const Sighting& b) {
           return a.bytes != b.bytes || timeline.ranks[a.index].rank == timeline.ranks[b.index].rank;
         }) == meeting.end();
}

// The root or sender if there is one, else the lowest rank. Pairing only with it keeps the links few.
const Sighting& HubOf(std::span<const Sighting> meeting) {
  const auto source = std::ranges::find_if(meeting, [](const Sighting& s) { return s.needed && !s.depends; });
  const auto sink = std::ranges::find_if(meeting, [](const Sighting& s) { return s.needed && s.depends; });
  return sink != meeting.end() ? *sink : source != meeting.end() ? *source : meeting.front();
}

void AddEvidence(const Timeline& timeline, const Sighting& from, const Sighting& to, OffsetEvidence& evidence) {
  const int64_t slack_ns = kKernelTimeSlackNs + timeline.ranks[from.index].head().clock_uncertainty_ns() +
                           timeline.ranks[to.index].head().clock_uncertainty_ns();
  if (from.needed && to.depends) evidence.at_most.push_back({from.start_ns, to.end_ns - from.start_ns + slack_ns});
  if (to.needed && from.depends) evidence.at_least.push_back({from.end_ns, to.start_ns - from.end_ns - slack_ns});
  if (from.ends_together) evidence.near.push_back({from.end_ns, to.end_ns - from.end_ns});
}

}  // namespace

std::vector<ClockLink> LinkClocks(const Timeline& timeline, const std::vector<int>& clock_of) {
  const std::vector<bool> wanted = SpansClocks(timeline, clock_of);
  if (std::find(wanted.begin(), wanted.end(), true) == wanted.end()) return {};
  std::mutex mutex;
  std::vector<Sighting> all;
  ParallelFor(timeline.ranks.size(), [&](size_t index) {
    const std::vector<Sighting> own = SightingsOf(timeline, index, wanted);
    const std::lock_guard lock(mutex);
    all.insert(all.end(), own.begin(), own.end());
    return absl::OkStatus();
  }).IgnoreError();
  std::ranges::sort(all, {}, [](const Sighting& s) { return std::pair(s.id, s.index); });

  std::vector<ClockLink> links;
  absl::flat_hash_map<std::pair<int, int>, size_t> link_of;
  for (auto begin = all.begin(), end = begin; begin != all.end(); begin = end) {
    while (end != all.end() && end->id == begin->id) ++end;
    const std::span<const Sighting> meeting(begin, end);
    if (!IsOneOperation(timeline, meeting)) continue;
    const Sighting& hub = HubOf(meeting);
    for (const Sighting& other : meeting) {
      if (clock_of[other.index] == clock_of[hub.index]) continue;
      const bool outwards = clock_of[hub.index] > clock_of[other.index];
      const Sighting& from = outwards ? hub : other;
      const Sighting& to = outwards ? other : hub;
      const auto [place, added] = link_of.try_emplace({clock_of[from.index], clock_of[to.index]}, links.size());
      if (added) links.push_back({clock_of[from.index], clock_of[to.index]});
      AddEvidence(timeline, from, to, links[place->second].evidence);
    }
  }
  return links;
}

}  // namespace ndtrace
