#include "daemon/output/page/scope.h"

#include <algorithm>
#include <set>

namespace ndtrace {
namespace {

constexpr size_t kPageSpans = 120'000;
constexpr size_t kPagePasses = 200'000;
constexpr size_t kFewestFullRanks = 4;
constexpr size_t kOtherSlicesOfStep = 2;  // The optimizer, and a stall or some other work.
constexpr size_t kSliceHeadroom = 2;

// Returns positions in Timeline::ranks, with those that the page should show first. They may repeat.
std::vector<size_t> RanksByInterest(const Timeline& timeline, const Report& report, size_t room) {
  const size_t count = timeline.ranks.size();
  std::vector<size_t> order;
  for (const Finding& finding : report.findings) {
    for (size_t index = 0, taken = 0; index < count && taken <= room / 4; ++index) {
      if (!finding.ranks.contains(timeline.ranks[index])) continue;
      order.push_back(index);
      ++taken;
    }
  }
  const GlobalRank centre = timeline.ranks[order.empty() ? 0 : order.front()].rank;
  constexpr std::array kAxes = {kPp, kTp, kCp, kDp};
  for (const Axis along : kAxes) {
    for (size_t index = 0; index < count && order.size() < room * 3 / 4 && timeline.mesh.known(along); ++index) {
      const auto shared = [&](Axis axis) {
        return axis == along ||
               timeline.mesh.Coordinate(timeline.ranks[index].rank, axis) == timeline.mesh.Coordinate(centre, axis);
      };
      if (std::ranges::all_of(kAxes, shared)) order.push_back(index);
    }
  }
  // Halving the stride keeps the sample even wherever it ends.
  for (size_t stride = count; stride > 0; stride /= 2) {
    for (size_t index = 0; index < count; index += stride) order.push_back(index);
  }
  return order;
}

// The steps that show the findings and the outliers take up to half of the room, and the last ones the rest.
std::vector<int> StepsByInterest(const Timeline& timeline, const Report& report, size_t room) {
  std::set<int> steps;
  const auto take_longest = [&](std::vector<int> candidates, size_t count) {
    std::ranges::stable_sort(candidates, std::greater(), [&](int step) { return timeline.steps[step].duration_ns; });
    for (size_t i = 0; i < std::min(count, candidates.size()) && 2 * steps.size() < room; ++i)
      steps.insert(candidates[i]);
  };
  for (const Finding& finding : report.findings) take_longest(finding.steps, 1);
  std::vector<int> outliers;
  std::ranges::copy_if(report.steady.steps, std::back_inserter(outliers),
                       [&](int step) { return report.steps[step].outlier; });
  // A lasting fault shows best in an ordinary step.
  if (room > 1 || report.findings.empty()) take_longest(outliers, room);
  for (const bool steady : {true, false}) {
    for (int step = timeline.steps.size(); step-- > 0 && steps.size() < room;) {
      if (timeline.steps[step].steady() == steady) steps.insert(step);
    }
  }
  return {steps.begin(), steps.end()};
}

}  // namespace

bool PageScope::Holds(const Timeline& timeline, int step, JobTime start_ns) const {
  if (timeline.steps.empty()) return true;
  if (step < 0) {
    const auto next = std::ranges::upper_bound(timeline.steps, start_ns, {}, &JobStep::start_ns);
    step = std::max<int>(next - timeline.steps.begin() - 1, 0);
  }
  return std::ranges::binary_search(steps, step);
}

PageScope ChoosePageScope(const Timeline& timeline, const Report& report) {
  const size_t count = timeline.ranks.size(), steps = std::max<size_t>(timeline.steps.size(), 1);
  size_t spans = 1, passes = 1;  // Of the busiest rank in one step.
  for (const Rank& rank : timeline.ranks) {
    const std::array<PhaseTotal, kPhaseCount>& phases = report.ranks[rank.index].phases;
    spans = std::max<size_t>(spans, rank.head().spans() / steps);
    passes = std::max<size_t>(
        passes,
        (phases[static_cast<int>(Phase::kForward)].count + phases[static_cast<int>(Phase::kBackward)].count) / steps +
            kOtherSlicesOfStep);
  }

  const Rank& first = timeline.ranks.front();
  PageScope scope{.steps = StepsByInterest(timeline, report, std::max<size_t>(kPageSpans / spans / count, 1)),
                  .origin_ns = timeline.ClockOf(first)(ProcessTime{first.head().first_start_ns()})};
  const size_t full = std::min(count, std::max(kPageSpans / spans, kFewestFullRanks));
  const size_t drawn = std::max(full, kPagePasses / passes);
  scope.slices_per_rank = kSliceHeadroom * kPageSpans / full;
  scope.detail.resize(count, PageScope::kLeftOut);
  size_t taken = 0;
  for (const size_t index : RanksByInterest(timeline, report, full)) {
    if (taken == drawn) break;
    if (scope.detail[index] != PageScope::kLeftOut) continue;
    scope.detail[index] = taken++ < full ? PageScope::kFull : PageScope::kPasses;
  }
  return scope;
}

}  // namespace ndtrace
