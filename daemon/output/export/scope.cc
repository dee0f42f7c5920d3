#include "daemon/output/export/scope.h"

#include <algorithm>
#include <numeric>

#include "base/clock.h"
#include "daemon/output/export/view.h"
#include "proto/records.h"

namespace ndtrace {
namespace {

// Two steps show the boundary between them. A job without steps keeps as much time as a long step takes.
constexpr size_t kFewestSteps = 2;
constexpr int64_t kShortestWindowNs = 2 * kSecond;
// Ranks and steps differ in size, so aim below the limit.
constexpr double kBudgetMargin = 0.9;

bool KeepFewerSteps(const Timeline& timeline, Scope& scope, size_t fewest, double share) {
  std::vector<int> steps = StepsOf(timeline, scope);
  const size_t count = std::max<size_t>(steps.size() * share, fewest);
  if (steps.empty() || count >= steps.size() + (scope.steps.empty() ? 1 : 0)) return false;
  std::stable_partition(steps.begin(), steps.end(), [&](int step) { return !timeline.steps[step].warm_up; });
  steps.resize(count);
  std::sort(steps.begin(), steps.end());
  scope.steps = steps;
  return true;
}

bool KeepLessTime(const Timeline& timeline, Scope& scope, int64_t shortest_ns, double share) {
  TimeRange times;
  for (const int step : scope.steps) {
    times.Add(timeline.steps[step].start_ns);
    times.Add(timeline.steps[step].end_ns);
  }
  for (const size_t index : scope.ranks) {
    const Rank& rank = timeline.ranks[index];
    if (!scope.steps.empty() || rank.head().kernels() == 0) continue;
    times.Add(timeline.ClockOf(rank).to_job(rank.head().first_start_ns()));
    times.Add(timeline.ClockOf(rank).to_job(rank.head().last_end_ns()));
  }
  if (times.empty()) return false;
  const int64_t length_ns = scope.until_ns.value_or(JobTime{times.latest}) - JobTime{times.earliest};
  if (length_ns <= shortest_ns) return false;
  scope.until_ns = JobTime{times.earliest} + std::max<int64_t>(length_ns * share, shortest_ns);
  return true;
}

}  // namespace

std::vector<int> StepsOf(const Timeline& timeline, const Scope& scope) {
  std::vector<int> all(timeline.steps.size());
  std::iota(all.begin(), all.end(), 0);
  return scope.steps.empty() ? all : scope.steps;
}

bool KeepRanks(const Timeline& timeline, Scope& scope, Axis view, size_t count) {
  if (scope.ranks.size() <= count) return false;
  std::vector<size_t> kept;
  for (const AxisGroup& axis_group : ArrangeRanks(timeline, scope.ranks, view == kNoAxis ? kPp : view)) {
    if (!kept.empty() && kept.size() + axis_group.entries.size() > count) break;
    for (const AxisGroup::Entry& entry : axis_group.entries) kept.push_back(entry.index);
  }
  kept.resize(std::min(kept.size(), count));
  std::sort(kept.begin(), kept.end());
  scope.ranks = kept;
  return true;
}

std::optional<Scope> ShrinkScope(const Timeline& timeline, Scope scope, Axis view, double share) {
  share = std::min(share, 1.0) * kBudgetMargin;
  const bool shrunk = std::exchange(scope.host, false) || std::exchange(scope.kernels, false) ||
                      KeepFewerSteps(timeline, scope, kFewestSteps, share) ||
                      (timeline.steps.empty() && KeepLessTime(timeline, scope, kShortestWindowNs, share)) ||
                      KeepRanks(timeline, scope, view, std::max<size_t>(scope.ranks.size() * share, 1)) ||
                      KeepFewerSteps(timeline, scope, 1, share) ||
                      KeepLessTime(timeline, scope, kMillisecond, std::min(share, 0.5));
  return shrunk ? std::optional(scope) : std::nullopt;
}

JobTime CaptureStart(const Timeline& timeline) {
  TimeRange starts;
  for (const Rank& rank : timeline.ranks) {
    const pb::DigestHead& head = rank.head();
    const bool aged = std::ranges::any_of(head.meta().stored_before(), [](uint64_t count) { return count > 0; });
    if (head.meta().begin_ns() != 0 && !aged) starts.Add(timeline.ClockOf(rank).to_job(head.meta().begin_ns()));
    if (head.last_end_ns() != 0) starts.Add(timeline.ClockOf(rank).to_job(head.first_start_ns()));
  }
  return JobTime{starts.empty() ? 0 : starts.earliest};
}

std::vector<GlobalRank> GlobalRanks(const Timeline& timeline, const std::vector<size_t>& indices) {
  std::vector<GlobalRank> ranks(indices.size());
  std::transform(indices.begin(), indices.end(), ranks.begin(), [&](size_t i) { return timeline.ranks[i].rank; });
  return ranks;
}

}  // namespace ndtrace
