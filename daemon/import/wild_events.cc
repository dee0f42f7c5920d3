#include "daemon/import/wild_events.h"

#include <algorithm>

#include "base/clock.h"
#include "base/statistics.h"
#include "daemon/store/wild_times.h"

namespace ndtrace {
namespace {

constexpr double kOutlyingShare = 0.05;
constexpr int64_t kLeastMarginNs = 5 * kSecond;
// A GPU's clock may be mapped to the host's with an error of milliseconds, and an idle GPU starts at once.
constexpr int64_t kNearLaunchNs = kSecond;

// From the first to the last event that is either among the bulk or confirmed by a second time.
TimeRange TrustedTimes(const RankTrace& rank, const auto& launch_of) {
  std::vector<int64_t> starts;
  for (const Activity& activity : rank.activities) starts.push_back(activity.start);
  TimeRange times;
  times.Add(Quantile(starts, kOutlyingShare));
  // Quantile rounds down, which would leave out the last of very few.
  times.Add(starts.size() < 4 ? std::ranges::max(starts) : Quantile(starts, 1 - kOutlyingShare));
  for (const Activity& activity : rank.activities) {
    const Launch* launch = launch_of(activity);
    if (launch != nullptr && std::abs(activity.start - launch->time_ns) < kNearLaunchNs) times.Add(activity.start);
  }
  // A long wait at the end shows in the range around it, such as the profiler's step.
  const TimeRange launched = times;
  for (const Range& range : rank.ranges) {
    if (range.begin_ns >= launched.earliest - kLeastMarginNs && range.begin_ns <= launched.latest) {
      times.Add(range.begin_ns + range.duration_ns);
    }
  }
  return times;
}

}  // namespace

std::vector<Activity> RemoveWildEvents(RankTrace& rank, CountedNotes& notes) {
  std::vector<Activity> removed;
  const auto remove_if = [&](const auto& is_wild) {
    std::ranges::copy_if(rank.activities, std::back_inserter(removed), is_wild);
    std::erase_if(rank.activities, is_wild);
  };
  remove_if([](const Activity& activity) { return activity.start < 0; });
  // CUPTI gives work that it could not time the start 0, and there may be much of that.
  const auto near_zero = [](const Activity& activity) { return activity.start > 0 && activity.start < 3600 * kSecond; };
  if (std::ranges::none_of(rank.activities, near_zero) && std::ranges::any_of(rank.activities, &Activity::start)) {
    remove_if([](const Activity& activity) { return activity.start == 0; });
  }
  std::ranges::copy(RemoveOutOfStreamOrder(rank.activities), std::back_inserter(removed));
  if (!rank.activities.empty()) {
    const TimeRange times = TrustedTimes(rank, [&](const Activity& activity) {
      const auto launch = std::ranges::lower_bound(rank.launches, activity.correlation, {}, &Launch::correlation);
      return launch != rank.launches.end() && launch->correlation == activity.correlation ? &*launch : nullptr;
    });
    const int64_t margin_ns = std::clamp(times.latest - times.earliest, kLeastMarginNs, kMaxDuration);
    const auto is_outside = [&](int64_t from_ns, int64_t to_ns) {
      return from_ns < times.earliest - margin_ns || to_ns > times.latest + margin_ns;
    };
    remove_if([&](const Activity& each) { return is_outside(each.start, each.start + each.duration); });
    const size_t launches =
        std::erase_if(rank.launches, [&](const Launch& each) { return is_outside(each.time_ns, each.time_ns); });
    if (launches > 0) notes["launch(es), call(s) or annotation(s) with no usable time were left out"] += launches;
  }
  rank.lost_activities += removed.size();
  if (!removed.empty()) notes["kernel(s), copies or memsets with no usable time were left out"] += removed.size();
  return removed;
}

}  // namespace ndtrace
