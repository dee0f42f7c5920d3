#include "daemon/analysis/finding.h"

#include <set>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/text.h"
#include "daemon/timeline/ranks.h"

namespace ndtrace {

std::vector<int> Inquiry::GlobalRanks(std::span<const int> indices) const {
  std::vector<int> ranks;
  for (const int index : indices) ranks.push_back(timeline.ranks[index].rank);
  std::ranges::sort(ranks);
  return ranks;
}

std::string Inquiry::Name(std::span<const int> indices) const {
  std::set<std::string> hosts, pods;
  for (const int index : indices) {
    hosts.insert(timeline.ranks[index].host);
    pods.emplace(timeline.ranks[index].setting("NDTRACE_POD"));
  }
  std::vector<std::string> details;
  if (hosts.size() == 1 && !hosts.begin()->empty() && *hosts.begin() != kUnknownHost) {
    details.push_back("host " + *hosts.begin());
  }
  if (pods.size() == 1 && !pods.begin()->empty()) details.push_back("pod " + *pods.begin());
  if (indices.size() == 1) details.push_back(timeline.mesh.Describe(timeline.ranks[indices[0]].rank));
  std::erase(details, "");
  return NameRanks(GlobalRanks(indices)) + (details.empty() ? "" : " (" + absl::StrJoin(details, ", ") + ")");
}

std::string FormatExcess(double ratio) {
  return ratio < 1.5 ? FormatShare(ratio - 1) : absl::StrFormat("%.1fx", ratio);
}

}  // namespace ndtrace
