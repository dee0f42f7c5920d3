#include "daemon/analysis/what_if/window.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/statistics.h"
#include "daemon/analysis/breakdown/profile.h"
#include "daemon/analysis/breakdown/thresholds.h"

namespace ndtrace {
namespace {

constexpr double kTaskBudget = 1 << 20;
constexpr int kMostReplayedSteps = 1024;

// The replay has no tasks for an interlude, so a step after one would seem to wait for its hosts. The recording's first
// step lacks what the hosts did before its first kernel.
std::vector<int> StepsThatFollowAStep(const Timeline& timeline, std::vector<int> steps) {
  std::erase_if(steps, [&](int step) {
    return std::ranges::binary_search(timeline.interludes, step - 1, {}, &Interlude::after_step);
  });
  if (steps.size() > 1 && steps.front() == 0 && timeline.capabilities.continuous_time) steps.erase(steps.begin());
  return steps;
}

}  // namespace

double ReplayWindow::MeanStepNs(std::span<const double> steps_ns) const {
  return std::inner_product(weights.begin(), weights.end(), steps_ns.begin(), 0.0);
}

ReplayWindow ChooseWindow(const Timeline& timeline) {
  const std::vector<int> steady = SteadySteps(timeline), usable = StepsThatFollowAStep(timeline, steady);
  if (usable.empty()) return {};
  double spans = 1;
  for (const Rank& rank : timeline.ranks) spans += rank.head().spans();
  const double affordable = kTaskBudget / spans * static_cast<double>(timeline.steps.size());
  ReplayWindow window;
  window.count =
      std::min<int>(usable.back() + 1 - usable.front(), std::clamp<double>(affordable, 2, kMostReplayedSteps));

  // The last steps, unless a step that stands out would then have none like it.
  const auto duration_of = [&](int step) { return timeline.steps[step].duration_ns; };
  const int slowest = std::ranges::max(usable, {}, duration_of);
  window.first = usable.back() + 1 - window.count;
  const std::vector<int> last_ones(std::ranges::lower_bound(usable, window.first), usable.end());
  if (duration_of(slowest) >
      kThresholds.outlier_step_ratio * duration_of(std::ranges::max(last_ones, {}, duration_of))) {
    window.first = std::max(usable.front(), slowest + 1 - window.count);
  }

  // A step that is not replayed counts as the replayed one that is nearest to it in duration.
  std::vector<int> replayed(std::ranges::lower_bound(usable, window.first),
                            std::ranges::lower_bound(usable, window.first + window.count));
  std::ranges::sort(replayed, {}, duration_of);
  window.weights.resize(window.count);
  for (const int step : usable) {
    int like = step;
    if (step < window.first || step >= window.first + window.count) {
      const auto above = std::ranges::lower_bound(replayed, duration_of(step), {}, duration_of);
      const int shorter = above[above == replayed.begin() ? 0 : -1], longer = above[above == replayed.end() ? -1 : 0];
      const auto distance = [&](int other) { return std::abs(duration_of(other) - duration_of(step)); };
      like = distance(longer) < distance(shorter) ? longer : shorter;
    }
    window.weights[like - window.first] += Share(1, usable.size());
  }
  return window;
}

}  // namespace ndtrace
