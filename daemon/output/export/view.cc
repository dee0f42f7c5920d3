#include "daemon/output/export/view.h"

#include <algorithm>
#include <map>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/text.h"

namespace ndtrace {
namespace {

std::string ZeroPadded(int number, int count) {
  return absl::StrFormat("%0*d", absl::StrCat(std::max(count - 1, 0)).size(), number);
}

// "pp=03 ", or nothing for an axis that does not tell ranks apart.
std::string PaddedCoordinate(const Mesh& mesh, GlobalRank rank, Axis axis) {
  if (axis == kNoAxis || !mesh.known(axis) || mesh.size(axis) == 1) return "";
  return absl::StrFormat("%s=%s ", AxisName(axis), ZeroPadded(mesh.Coordinate(rank, axis), mesh.size(axis)));
}

// What the ranks of one group along `view` have in common.
std::string OtherCoordinates(const Mesh& mesh, GlobalRank rank, Axis view) {
  if (view == kEp) {
    // Expert groups are laid over the other axes, so one is named after its first rank.
    const int first = rank - mesh.Coordinate(rank, kEp) * mesh.axes[kEp].stride;
    return absl::StrCat(PaddedCoordinate(mesh, rank, kPp), "group ", ZeroPadded(first, mesh.world_size), " ");
  }
  std::string others;
  for (const Axis axis : {kPp, kDp, kCp, kTp}) {
    if (axis != view) others += PaddedCoordinate(mesh, rank, axis);
  }
  return others;
}

}  // namespace

std::vector<AxisGroup> ArrangeRanks(const Timeline& timeline, std::span<const size_t> indices, Axis view) {
  const Mesh& mesh = timeline.mesh;
  std::map<std::string, std::vector<AxisGroup::Entry>> by_group;
  for (const size_t index : indices) {
    const Rank& rank = timeline.ranks[index];
    std::string others = OtherCoordinates(mesh, rank.rank, view);
    std::string own = PaddedCoordinate(mesh, rank.rank, view) + "rank " + ZeroPadded(rank.rank, mesh.world_size);
    // Groups and tracks of one name would be merged.
    const auto claimed_by = [&](size_t i) { return i < timeline.ranks.size() && timeline.ranks[i].rank == rank.rank; };
    if (claimed_by(index - 1) || claimed_by(index + 1)) absl::StrAppend(&own, " (duplicate ", index, ")");
    std::string name = view == kNoAxis ? absl::StrCat(own, " ", others) : absl::StrCat(others, own, " ");
    if (!rank.host.empty()) absl::StrAppend(&name, "on ", Printable(rank.host));
    absl::StripTrailingAsciiWhitespace(&name);
    absl::StripTrailingAsciiWhitespace(&others);
    by_group[view == kNoAxis ? "" : others].push_back({index, name, own});
  }
  std::vector<AxisGroup> axis_groups;
  for (auto& [others, entries] : by_group) {
    std::sort(entries.begin(), entries.end(), [](const auto& a, const auto& b) { return a.name < b.name; });
    // The capital puts these above the ranks.
    axis_groups.push_back(
        {absl::StrFormat("Along %s%s%s", AxisName(view), others.empty() ? "" : " at ", others), entries});
  }
  return axis_groups;
}

}  // namespace ndtrace
