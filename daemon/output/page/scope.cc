#include "daemon/output/page/scope.h"

#include <algorithm>

#include "base/status.h"

namespace ndtrace {
namespace {

constexpr size_t kPageSpans = 120'000;
constexpr size_t kPagePasses = 200'000;
constexpr size_t kFewestFullRanks = 4;
// Stages and steps differ in their number of spans, and only a few ranks are looked at beforehand.
constexpr size_t kProbedRanks = 3;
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

}  // namespace

absl::StatusOr<PageScope> ChoosePageScope(const Timeline& timeline, const Report& report) {
  const size_t count = timeline.ranks.size(), steps = timeline.steps.size();
  size_t spans = 1, passes = 1;  // Of one rank in one step.
  const size_t probes = std::min(count, kProbedRanks);
  for (size_t probe = 0; probe < probes; ++probe) {
    NDT_ASSIGN_OR_RETURN(const RankTimeline rank, timeline.Load(probe * (count - 1) / std::max<size_t>(probes - 1, 1)));
    spans = std::max(spans, rank.digest.spans.size() / std::max<size_t>(steps, 1));
    passes = std::max(passes, rank.passes.size() / std::max<size_t>(steps, 1));
  }

  PageScope scope;
  scope.steps = std::min(steps, std::max<size_t>(kPageSpans / (spans * count), 1));
  scope.first_step = steps - scope.steps;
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
