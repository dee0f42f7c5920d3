#include "daemon/timeline/mesh/mesh_inference.h"

#include <algorithm>
#include <map>
#include <set>

#include "absl/strings/str_cat.h"
#include "base/statistics.h"
#include "base/text.h"
#include "daemon/timeline/job/warnings.h"

namespace ndtrace {
namespace {

// With more communication than this unexplained, an axis that was not seen may still be there.
constexpr double kMostUnattributed = 0.05;

class MeshInference {
 public:
  MeshInference(const RecordedJob& job, std::span<const RankTraffic> traffic, std::span<const GroupUse> uses)
      : job_(job), traffic_(traffic), uses_(uses) {
    mesh_.world_size = job.world_size;
    const auto is_partial = [](const RankTraffic& rank) { return !rank.whole_steps; };
    has_steps_ = std::ranges::any_of(traffic, &RankTraffic::has_steps);
    whole_steps_ = 2 * std::ranges::count_if(traffic, is_partial) < traffic.size();
  }

  Mesh Infer() && {
    if (mesh_.world_size > 1) {
      FindPipeline();
      SetAxisFromGroups(kTp, GroupsOf(GroupUse::kTensor));
      SetAxisFromGroups(kEp, GroupsOf(GroupUse::kExpert));
      FindContext();
      MarkUnobservedAxesUnknown();
      FindData();
      if (!whole_steps_) MarkAxesUnknownWithoutWholeSteps();
    }
    const bool any = mesh_.known(kPp) || mesh_.known(kDp) || mesh_.known(kTp);
    mesh_.source = any ? "inferred" : "unknown";
    return std::move(mesh_);
  }

 private:
  std::vector<int> GroupsOf(GroupUse::Kind kind) const {
    std::vector<int> groups;
    for (int group = 0; group < uses_.size(); ++group) {
      if (uses_[group].kind == kind) groups.push_back(group);
    }
    return groups;
  }

  std::string DescribeGroup(int group) const {
    std::vector<GlobalRank> members = job_.groups[group].members;
    std::erase(members, kNoRank);
    return absl::StrCat("the communicator of ", NameRanks(members), " has ", uses_[group].reason);
  }

  void SetAxis(Axis axis, int size, int stride, const std::string& why) {
    mesh_.axes[axis] = {size, size > 1 ? stride : 1};
    mesh_.evidence.push_back(absl::StrCat(std::string(AxisName(axis)), "=", size, ": ", why));
  }

  void SetUnknown(Axis axis, const std::string& why) {
    if (!std::exchange(mesh_.axes[axis], {.known = false}).known) return;
    std::erase_if(mesh_.evidence, [&](const std::string& line) { return line.starts_with(AxisName(axis)); });
    mesh_.evidence.push_back(absl::StrCat(std::string(AxisName(axis)), " is unknown: ", why));
  }

  bool DividesWorld(int size, int stride) const {
    return stride > 0 && mesh_.world_size % (int64_t{size} * stride) == 0;
  }

  // The groups of one axis must all have one shape.
  void SetAxisFromGroups(Axis axis, std::vector<int> groups) {
    if (groups.empty()) return;
    if (std::ranges::any_of(groups, [&](int group) { return uses_[group].named; })) {
      std::erase_if(groups, [&](int group) { return !uses_[group].named; });
    }
    const int example = *std::ranges::max_element(groups, {}, [&](int group) { return uses_[group].stride; });
    const int size = job_.groups[example].size(), stride = uses_[example].stride;
    const bool alike = std::ranges::all_of(groups, [&](int group) {
      return job_.groups[group].size_known && job_.groups[group].size() == size &&
             (uses_[group].stride == stride || uses_[group].stride == 0);
    });
    if (alike && DividesWorld(size, stride)) {
      SetAxis(axis, size, stride, DescribeGroup(example));
    } else {
      SetUnknown(axis, DescribeGroup(example) + ", but such communicators form no regular grid");
    }
  }

  void FindPipeline() {
    std::map<int, std::set<int>> neighbours;
    int stride = mesh_.world_size, widest = 0, first_stages_lowest = 0;
    for (size_t index = 0; index < traffic_.size(); ++index) {
      const int rank = job_.ranks[index].rank;
      for (const auto& [key, counts] : traffic_[index].peers) {
        if (!uses_[key.first].pipeline || key.second == rank) continue;
        neighbours[rank].insert(key.second);
        if (key.second >= 0) stride = std::min(stride, std::abs(key.second - rank));
      }
    }
    if (neighbours.empty()) return;
    for (int group = 0; group < uses_.size(); ++group) {
      const int size = job_.groups[group].size();
      if (uses_[group].pipeline && uses_[group].stride == stride && size < mesh_.world_size) {
        widest = std::max(widest, size);
      }
    }
    // Follow each pipeline from its lowest rank. It is whole if no neighbour of any stage went unrecorded.
    int longest = 0;
    bool whole = false, regular = stride < mesh_.world_size;
    for (const auto& [first, ignored] : neighbours) {
      if (!regular || (neighbours.contains(first - stride) && neighbours.at(first).contains(first - stride))) continue;
      int stages = 0;
      bool recorded = whole_steps_ && !neighbours.at(first).contains(first - stride);
      for (int rank = first;; rank += stride) {
        ++stages;
        const auto found = neighbours.find(rank);
        recorded &= found != neighbours.end() && !found->second.contains(-1);
        if (found == neighbours.end()) break;
        regular &=
            std::ranges::all_of(found->second, [&](int peer) { return peer < 0 || (peer - rank) % stride == 0; });
        if (!found->second.contains(rank + stride)) break;
      }
      regular &= !(whole && recorded && stages != longest);
      whole |= recorded;
      longest = std::max(longest, stages);
    }
    const int size = std::max({longest, widest, 2});
    if (!regular || !DividesWorld(size, stride))
      return SetUnknown(kPp, "the ranks that send activations form no regular grid");
    pipeline_may_be_longer_ = !whole && widest <= 2;
    for (size_t index = 0; index < traffic_.size(); ++index) {
      const int place = job_.ranks[index].rank / stride % size;
      if (!traffic_[index].whole_steps) continue;
      const auto receives_first = [&](const auto& entry) { return uses_[entry.first].pipeline && !entry.second; };
      if (std::ranges::any_of(traffic_[index].sends_first, receives_first)) continue;
      if (neighbours.contains(job_.ranks[index].rank)) first_stages_lowest += (place == 0) - (place == size - 1);
    }
    mesh_.stages_descend = first_stages_lowest < 0;
    SetAxis(kPp, size, stride,
            absl::StrCat("ranks ", stride, " apart send each other large tensors, one way at a time"));
  }

  // A context group that gathers keys and values looks like a sharded data group, but lies inside the real one.
  void FindContext() {
    std::vector<int> groups = GroupsOf(GroupUse::kContext);
    std::erase_if(groups, [&](int group) { return Varies(group, kPp); });
    // The group that reduces experts' gradients lies inside it too.
    if (groups.empty() && mesh_.size(kEp) == 1 && mesh_.known(kEp) && GroupsOf(GroupUse::kEvenAllToAll).empty() &&
        whole_steps_) {
      for (const auto& [id, inner] : job_.ranks.front().group_of) {
        for (const auto& [other_id, outer] : job_.ranks.front().group_of) {
          const bool nested = inner != outer && IsData(inner) && IsData(outer) && uses_[inner].gathers &&
                              !uses_[inner].named && uses_[outer].gathers && Contains(outer, inner);
          if (nested) groups.push_back(inner);
        }
      }
    }
    SetAxisFromGroups(kCp, groups);
    if (const std::vector<int> even = GroupsOf(GroupUse::kEvenAllToAll); !even.empty()) {
      const std::string why = DescribeGroup(even.front()) + ", which experts and sequence shards both have";
      if (mesh_.size(kEp) == 1) SetUnknown(kEp, why);
      if (mesh_.size(kCp) == 1) SetUnknown(kCp, why);
    }
  }

  void MarkUnobservedAxesUnknown() {
    double unattributed = 0, all = 0;
    for (const RankTraffic& rank : traffic_)
      unattributed += rank.unattributed_kernels, all += rank.communication_kernels;
    const std::vector<int> unclear = GroupsOf(GroupUse::kUnclear);
    if (!unclear.empty() && mesh_.size(kTp) == 1) SetUnknown(kTp, DescribeGroup(unclear.front()));
    if (all > 0 && Share(unattributed, all) <= kMostUnattributed) return;
    if (mesh_.size(kPp) * mesh_.size(kTp) * mesh_.size(kCp) == mesh_.world_size) return;
    for (const Axis axis : {kPp, kTp}) {
      if (mesh_.size(axis) > 1) continue;
      SetUnknown(axis, all > 0 ? "too many communication kernels have no known operation" : "no rank communicates");
    }
  }

  // Part of a step may lack the traffic of a whole axis, so its mesh stands only if it accounts for all that is there.
  void MarkAxesUnknownWithoutWholeSteps() {
    const bool unexplained = std::ranges::any_of(uses_, &GroupUse::unexplained);
    if (mesh_.known(kDp) && (!unexplained || mesh_.size(kDp) == 1)) return;
    const std::string why = has_steps_ ? "the steps were found only as repetitions, which may be parts of a step"
                                       : "no step was recorded whole; record at least two";
    if (pipeline_may_be_longer_) SetUnknown(kPp, why);
    for (const Axis axis : {kPp, kDp, kTp}) {
      if (axis == kDp || mesh_.size(axis) == 1) SetUnknown(axis, why);
    }
  }

  bool Varies(int group, Axis axis) const {
    std::set<int> places;
    for (const GlobalRank member : job_.groups[group].members) {
      if (member >= 0) places.insert(mesh_.Coordinate(member, axis));
    }
    return places.size() > 1;
  }

  bool IsData(int group) const { return uses_[group].kind == GroupUse::kData && !Varies(group, kPp); }

  bool Contains(int outer, int inner) const {
    const std::set<int> members(job_.groups[outer].members.begin(), job_.groups[outer].members.end());
    return std::ranges::all_of(job_.groups[inner].members, [&](int rank) { return members.contains(rank); });
  }

  // The rest of the ranks are replicas if gradients are reduced over just that many, in one go or, as in HSDP, in two.
  void FindData() {
    std::vector<Mesh::Extent> inner = {mesh_.axes[kPp], mesh_.axes[kCp], mesh_.axes[kTp]};
    const bool all_known = std::ranges::all_of(inner, &Mesh::Extent::known);
    std::erase_if(inner, [](const Mesh::Extent& extent) { return extent.size == 1; });
    std::ranges::sort(inner, {}, &Mesh::Extent::stride);
    int covered = 1, stride = 0, size = mesh_.world_size;
    for (const Mesh::Extent& extent : inner) {
      if (extent.stride % covered != 0) {
        for (const Axis axis : {kPp, kDp, kCp, kTp}) SetUnknown(axis, "the axes that the traffic suggests overlap");
        return;
      }
      if (stride == 0 && extent.stride > covered) stride = covered;
      covered = extent.stride * extent.size;
      size /= extent.size;
    }
    if (size == 1) {
      for (const Axis axis : {kPp, kCp, kTp}) mesh_.axes[axis].known = true;
      return;
    }
    for (size_t index = 0; all_known && index < std::min<size_t>(traffic_.size(), 64); ++index) {
      std::vector<int> groups;
      for (const auto& [id, group] : job_.ranks[index].group_of) {
        const bool carries_both = uses_[group].kind == GroupUse::kExpert && traffic_[index].groups.contains(group) &&
                                  traffic_[index].groups.at(group).backward_reductions > 0;
        // With one member recorded, the group that joins the first and last stage looks like a data group.
        const std::vector<GlobalRank>& members = job_.groups[group].members;
        if (pipeline_may_be_longer_ && members.size() == 2 && std::ranges::count(members, -1) > 0) continue;
        if ((IsData(group) || carries_both) && !Varies(group, kTp)) groups.push_back(group);
      }
      std::ranges::sort(groups);
      for (const int first : groups) {
        for (const int second : groups) {
          const int64_t ranks = int64_t{job_.groups[first].size()} * (first == second ? 1 : job_.groups[second].size());
          if (ranks != size * mesh_.size(kCp) && (ranks != size || Varies(first, kCp))) continue;
          return SetAxis(
              kDp, size, stride == 0 ? covered : stride,
              first == second ? DescribeGroup(first) : DescribeGroup(first) + ", and " + DescribeGroup(second));
        }
      }
    }
    if (pipeline_may_be_longer_) SetUnknown(kPp, "stages may be missing from the capture");
    SetUnknown(kDp, all_known ? absl::StrCat("no gradients are reduced over the other ", size, " ranks")
                              : "it is what the other axes leave");
  }

  const RecordedJob& job_;
  const std::span<const RankTraffic> traffic_;
  const std::span<const GroupUse> uses_;
  Mesh mesh_;
  bool has_steps_;
  bool whole_steps_;  // On most ranks.
  bool pipeline_may_be_longer_ = false;
};

}  // namespace

Mesh InferMesh(const RecordedJob& job, std::span<const RankTraffic> traffic, std::span<const GroupUse> uses) {
  return MeshInference(job, traffic, uses).Infer();
}

}  // namespace ndtrace
