#include "daemon/store/wild_times.h"

#include <algorithm>
#include <span>

#include "absl/container/flat_hash_map.h"
#include "base/clock.h"

namespace ndtrace {
namespace {

// Dependent launches overlap a little, and two threads' launches may reach a stream in the other order.
constexpr int64_t kStreamOrderSlackNs = 250 * kMillisecond;
// Two of these must contradict an activity, so that one wild time does not discredit its neighbours.
constexpr size_t kStreamNeighbours = 3;
// Where more than one in this many is out of order, the stream's ids do not tell the order.
constexpr size_t kActivitiesPerWildOne = 10;

bool HasLongStretch(std::span<const Activity> activities) {
  for (size_t i = 0; i < activities.size(); ++i) {
    const int64_t step_ns = i == 0 ? 0 : std::abs(activities[i].start - activities[i - 1].start);
    if (std::max(step_ns, activities[i].duration) > kStreamOrderSlackNs) return true;
  }
  return false;
}

// The kernels of one graph launch share an id and have no order among them.
std::vector<const Activity*> FindOutOfOrder(std::span<const Activity* const> stream) {
  std::vector<const Activity*> wild;
  for (size_t first = 0, end = 0; first < stream.size(); first = end) {
    while (end < stream.size() && stream[end]->correlation == stream[first]->correlation) ++end;
    const auto before = stream.first(first).last(std::min(first, kStreamNeighbours));
    const auto after = stream.subspan(end, std::min(stream.size() - end, kStreamNeighbours));
    for (const Activity* own : stream.subspan(first, end - first)) {
      const auto starts_later = [&](const Activity* other) { return other->start > own->start + kStreamOrderSlackNs; };
      const auto starts_earlier = [&](const Activity* other) {
        return other->start + kStreamOrderSlackNs < own->start + own->duration;
      };
      if (std::ranges::count_if(before, starts_later) >= 2 || std::ranges::count_if(after, starts_earlier) >= 2) {
        wild.push_back(own);
      }
    }
  }
  if (wild.size() > std::max<size_t>(stream.size() / kActivitiesPerWildOne, 1)) wild.clear();
  return wild;
}

}  // namespace

std::vector<Activity> RemoveOutOfStreamOrder(std::vector<Activity>& activities) {
  if (!HasLongStretch(activities)) return {};
  absl::flat_hash_map<std::pair<uint32_t, uint32_t>, std::vector<const Activity*>> streams;
  for (const Activity& each : activities) {
    if (each.correlation != 0 && !each.unfinished) streams[{each.device, each.stream}].push_back(&each);
  }
  std::vector<bool> is_wild(activities.size());
  for (auto& [key, stream] : streams) {
    // Correlation ids wrap.
    const auto order = [origin = stream[0]->correlation](const Activity* each) {
      return static_cast<int32_t>(each->correlation - origin);
    };
    if (!std::ranges::is_sorted(stream, {}, order)) std::ranges::stable_sort(stream, {}, order);
    for (const Activity* each : FindOutOfOrder(stream)) is_wild[each - activities.data()] = true;
  }
  std::vector<Activity> removed;
  for (size_t i = 0; i < activities.size(); ++i) {
    if (is_wild[i]) {
      removed.push_back(activities[i]);
    } else {
      activities[i - removed.size()] = activities[i];
    }
  }
  activities.resize(activities.size() - removed.size());
  return removed;
}

}  // namespace ndtrace
