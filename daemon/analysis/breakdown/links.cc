#include "daemon/analysis/breakdown/links.h"

#include <algorithm>

#include "base/statistics.h"

namespace ndtrace {

std::vector<Link> MeasureLinks(std::span<RankProfile> profiles) {
  std::map<LinkKey, LinkSamples> merged;
  for (RankProfile& profile : profiles) {
    for (const auto& [key, samples] : std::exchange(profile.links, {})) {
      LinkSamples& all = merged[key];
      all.ns_per_byte.insert(all.ns_per_byte.end(), samples.ns_per_byte.begin(), samples.ns_per_byte.end());
      all.bytes += samples.bytes;
      all.bus_bytes += samples.bus_bytes;
    }
  }
  std::vector<Link> links;
  for (const auto& [key, samples] : merged) {
    const int count = samples.ns_per_byte.size();
    links.push_back({key, count, samples.bytes / count, samples.bus_bytes / samples.bytes,
                     std::ranges::min(samples.ns_per_byte), Median(samples.ns_per_byte)});
  }
  return links;
}

std::vector<int> RanksOf(const Timeline& timeline, const Link& link) {
  if (link.key.sender != kNoRank) return {link.key.sender, link.key.receiver};
  return {timeline.groups[link.key.group].members.begin(), timeline.groups[link.key.group].members.end()};
}

}  // namespace ndtrace
