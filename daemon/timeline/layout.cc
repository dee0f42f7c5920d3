#include "daemon/timeline/layout.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "absl/strings/str_cat.h"
#include "base/statistics.h"
#include "base/status.h"
#include "daemon/timeline/group_kinds.h"
#include "daemon/timeline/mesh_inference.h"
#include "daemon/timeline/ranks.h"

namespace ndtrace {
namespace {

// How many different coordinates a group's known members have along each axis.
std::array<int, kAxisCount> SpreadOf(const Group& group, const Mesh& mesh) {
  std::array<int, kAxisCount> spread{};
  for (const Axis axis : {kPp, kDp, kCp, kTp}) {
    std::set<int> places;
    for (const int member : group.members) {
      if (member >= 0) places.insert(mesh.Coordinate(member, axis));
    }
    spread[axis] = places.size();
  }
  return spread;
}

// Only facts refute a mesh, so that a user can still correct a wrong inference.
std::string Contradiction(const Mesh& mesh, const Timeline& timeline, std::span<const RankTraffic> traffic,
                          std::span<const GroupUse> uses) {
  const bool size_is_stated = std::ranges::any_of(timeline.ranks, [](const Rank& rank) {
    return rank.process().has_world_size() || rank.rank_source == "communicators";
  });
  if (mesh.world_size < timeline.mesh.world_size || (size_is_stated && mesh.world_size > timeline.mesh.world_size)) {
    return absl::StrCat("it has ", mesh.world_size, " ranks and the job has ", timeline.mesh.world_size);
  }
  for (size_t index = 0; index < traffic.size(); ++index) {
    for (const auto& [key, counts] : traffic[index].peers) {
      const Group pair{.members = {timeline.ranks[index].rank, key.second}};
      if (key.second < 0 || !uses[key.first].pipeline) continue;
      const auto spread = SpreadOf(pair, mesh);
      const int stages_apart = std::abs(mesh.Coordinate(pair.members[0], kPp) - mesh.Coordinate(key.second, kPp));
      if (spread[kDp] * spread[kCp] * spread[kTp] > 1 || (stages_apart != 1 && stages_apart != mesh.size(kPp) - 1)) {
        return NameRanks(pair.members) + " are neighbours in a pipeline, but not in this mesh";
      }
    }
  }
  const bool has_experts = mesh.size(kEp) > 1 || std::ranges::count(uses, GroupUse::kExpert, &GroupUse::kind) > 0;
  for (size_t index = 0; index < uses.size(); ++index) {
    const Group& group = timeline.groups[index];
    const bool counts = uses[index].kind == GroupUse::kTensor || uses[index].kind == GroupUse::kData;
    if (!counts || std::ranges::count(group.members, -1) > 0) continue;
    const auto spread = SpreadOf(group, mesh);
    const bool is_box = spread[kPp] * spread[kDp] * spread[kCp] * spread[kTp] == group.size();
    const bool splits_shards = spread[kTp] > 1 && spread[kTp] < mesh.size(kTp) && !has_experts;
    if (!is_box || splits_shards || (spread[kPp] > 1 && (group.size() > 2 || uses[index].kind == GroupUse::kTensor))) {
      return NameRanks(group.members) + " share large collectives, but lie along no axis of this mesh";
    }
  }
  return "";
}

absl::Status SetMesh(std::span<const RankTraffic> traffic, std::span<const GroupUse> uses, Timeline& timeline) {
  const Mesh inferred = InferMesh(timeline, traffic, uses);
  const bool by_user = !timeline.options.mesh.empty();
  const std::string& text = by_user ? timeline.options.mesh : timeline.capture.parts.front().manifest.mesh();
  if (text.empty()) {
    timeline.mesh = inferred;
    return absl::OkStatus();
  }
  NDT_ASSIGN_OR_RETURN(Mesh mesh, ParseMesh(text));
  if (by_user) {
    if (const std::string why = Contradiction(mesh, timeline, traffic, uses); !why.empty()) {
      return absl::InvalidArgumentError(absl::StrCat("the mesh ", text, " contradicts the job: ", why,
                                                     ". Without --mesh it is ", inferred.ToString()));
    }
    const auto disagrees = [&](Axis axis) {
      return inferred.known(axis) && (inferred.size(axis) != mesh.size(axis) ||
                                      (axis != kDp && inferred.axes[axis].stride != mesh.axes[axis].stride));
    };
    if (std::ranges::any_of(std::array{kPp, kDp, kCp, kTp}, disagrees)) {
      timeline.warnings.push_back("The traffic suggests the mesh " + inferred.ToString() + ", not the one given.");
    }
  } else if (mesh.world_size < timeline.mesh.world_size) {
    return absl::DataLossError("the capture states a mesh with fewer ranks than it holds; give --mesh");
  }
  for (int rank = timeline.mesh.world_size; rank < mesh.world_size; ++rank) timeline.missing_ranks.push_back(rank);
  mesh.stages_descend = inferred.stages_descend;
  mesh.evidence = {by_user ? "given with --mesh" : "stated by the imported trace"};
  timeline.mesh = std::move(mesh);
  return absl::OkStatus();
}

void SetGroupAxis(const GroupUse& use, const Mesh& mesh, Group& group) {
  const auto spread = SpreadOf(group, mesh);
  const auto only = [&](Axis axis) {
    return spread[axis] > 1 && spread[axis] == spread[kPp] * spread[kDp] * spread[kCp] * spread[kTp];
  };
  if (use.kind == GroupUse::kExpert) {
    group.axis = kEp;
  } else if (use.kind == GroupUse::kEvenAllToAll && !only(kCp)) {
    group.axis = mesh.size(kEp) == group.size() ? kEp : kNoAxis;
  } else if (spread[kPp] > 1) {
    group.axis = only(kPp) ? kPp : kNoAxis;
    group.embedding = only(kPp) && use.kind == GroupUse::kData;
  } else if (only(kTp) || (use.kind == GroupUse::kTensor && mesh.source != "declared")) {
    // Copies of experts may be laid over the tensor ranks.
    group.axis = use.kind == GroupUse::kData && group.size() < mesh.size(kTp) ? kDp : kTp;
  } else if (only(kCp) && (use.kind != GroupUse::kData || mesh.size(kDp) > 1)) {
    group.axis = kCp;
  } else if (use.kind == GroupUse::kData || (spread[kDp] > 1 && spread[kTp] == 1)) {
    group.axis = kDp;
  }
}

// With m microbatches and v model chunks, each stage runs m * v backward passes. The first sends as many tensors
// forwards, and m * (v - 1) backwards to the last, which mirrors it. Gives microbatches and chunks, or zeros: a stage
// in the middle sends the same whether or not the pipeline is interleaved.
std::pair<int, int> CountOnStage(const RankTraffic& traffic, std::span<const GroupUse> uses, int rank,
                                 const Mesh& mesh) {
  const int passes = traffic.backward_passes;
  double forwards = 0, backwards = 0, sends = 0;
  bool is_first = mesh.Coordinate(rank, kPp) == 0;
  for (const auto& [key, counts] : traffic.peers) {
    if (!uses[key.first].pipeline) continue;
    is_first &= key.second >= 0;
    (key.second >= 0 && mesh.Coordinate(key.second, kPp) == 1 ? forwards : backwards) += counts.send_bursts;
    sends += counts.sends;
  }
  // This holds only where each transfer is one tensor, but needs no names for the peers. With two stages they are one.
  if (const int fewer = 2 * passes - std::lround(sends); fewer > 0 && passes % fewer == 0) {
    if (!is_first || mesh.size(kPp) == 2) return {fewer, passes / fewer};
  }
  const int microbatches = std::lround(forwards - backwards);
  if (!is_first || microbatches <= 0) return {};
  return {microbatches, std::lround(forwards / microbatches)};
}

void CountMicrobatches(std::span<const RankTraffic> traffic, std::span<const GroupUse> uses, Timeline& timeline) {
  if (timeline.steps.empty()) return;
  const bool pipelined = std::ranges::any_of(uses, &GroupUse::pipeline);
  std::vector<std::pair<int, int>> counted, counted_first;
  for (size_t index = 0; index < traffic.size(); ++index) {
    const int rank = timeline.ranks[index].rank;
    std::pair<int, int> count(traffic[index].unexplained_transfers ? 0 : traffic[index].backward_passes, 1);
    if (pipelined) count = CountOnStage(traffic[index], uses, rank, timeline.mesh);
    if (count.first > 0) (timeline.mesh.Coordinate(rank, kPp) == 0 ? counted_first : counted).push_back(count);
  }
  if (!counted_first.empty()) counted = std::move(counted_first);
  if (!counted.empty()) std::tie(timeline.microbatches, timeline.chunks) = Median(counted);
}

}  // namespace

absl::Status SetLayout(std::span<const RankTraffic> traffic, Timeline& timeline) {
  const std::vector<GroupUse> uses = FindGroupUses(timeline, traffic);
  NDT_RETURN_IF_ERROR(SetMesh(traffic, uses, timeline));
  for (size_t group = 0; group < uses.size(); ++group) SetGroupAxis(uses[group], timeline.mesh, timeline.groups[group]);
  CountMicrobatches(traffic, uses, timeline);
  return absl::OkStatus();
}

}  // namespace ndtrace
