#include "daemon/timeline/mesh/layout.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "daemon/timeline/mesh/group_uses.h"
#include "daemon/timeline/mesh/mesh_inference.h"
#include "daemon/timeline/mesh/microbatches.h"

namespace ndtrace {
namespace {

// How many different coordinates a group's known members have along each axis.
std::array<int, kAxisCount> SpreadOf(const Group& group, const Mesh& mesh) {
  std::array<int, kAxisCount> spread{};
  for (const Axis axis : {kPp, kDp, kCp, kTp}) {
    std::set<int> places;
    for (const GlobalRank member : group.members) {
      if (member >= 0) places.insert(mesh.Coordinate(member, axis));
    }
    spread[axis] = places.size();
  }
  return spread;
}

// Only facts refute a mesh, so that a user can still correct a wrong inference.
std::string FindContradiction(const Mesh& mesh, const RecordedJob& job, std::span<const RankTraffic> traffic,
                              std::span<const GroupUse> uses) {
  const bool size_is_stated = std::ranges::any_of(job.ranks, [](const Rank& rank) {
    return rank.process().has_world_size() || rank.rank_source == "communicators";
  });
  if (mesh.world_size < job.world_size || (size_is_stated && mesh.world_size > job.world_size)) {
    return absl::StrCat("it has ", mesh.world_size, " ranks and the job has ", job.world_size);
  }
  for (size_t index = 0; index < traffic.size(); ++index) {
    for (const auto& [key, counts] : traffic[index].peers) {
      const Group pair{.members = {job.ranks[index].rank, key.second}};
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
    const Group& group = job.groups[index];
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

absl::StatusOr<WithWarnings<Mesh>> ChooseMesh(const RecordedJob& job, std::span<const RankTraffic> traffic,
                                              std::span<const GroupUse> uses) {
  const Mesh inferred = InferMesh(job, traffic, uses);
  const bool by_user = !job.options.mesh.empty();
  const std::string& text = by_user ? job.options.mesh : job.capture.parts.front().manifest.mesh();
  if (text.empty()) return WithWarnings<Mesh>{inferred};
  std::vector<std::string> warnings;
  // An imported trace ends its mesh in "?" if it shows how many ranks lie along the last axis, but not that they are
  // tp.
  const bool doubts_tp = !by_user && text.ends_with('?');
  NDT_ASSIGN_OR_RETURN(Mesh mesh, ParseMesh(text.substr(0, text.size() - doubts_tp)));
  mesh.axes[kTp].known = !doubts_tp;
  if (by_user) {
    if (const std::string why = FindContradiction(mesh, job, traffic, uses); !why.empty()) {
      return absl::InvalidArgumentError(absl::StrCat("the mesh ", text, " contradicts the job: ", why,
                                                     ". Without --mesh it is ", inferred.ToString()));
    }
    const auto disagrees = [&](Axis axis) {
      return inferred.known(axis) && (inferred.size(axis) != mesh.size(axis) ||
                                      (axis != kDp && inferred.axes[axis].stride != mesh.axes[axis].stride));
    };
    if (std::ranges::any_of(std::array{kPp, kDp, kCp, kTp}, disagrees)) {
      warnings.push_back("The traffic suggests the mesh " + inferred.ToString() + ", not the one given.");
    }
  } else if (mesh.world_size < job.world_size) {
    return absl::DataLossError("the capture states a mesh with fewer ranks than it holds; give --mesh");
  }
  mesh.stages_descend = inferred.stages_descend;
  mesh.evidence = {by_user ? "given with --mesh" : "stated by the imported trace"};
  return WithWarnings<Mesh>{std::move(mesh), std::move(warnings)};
}

GroupRole RoleOf(const Group& group, const GroupUse& use, const Mesh& mesh) {
  GroupRole role;
  const auto spread = SpreadOf(group, mesh);
  const auto only = [&](Axis axis) {
    return spread[axis] > 1 && spread[axis] == spread[kPp] * spread[kDp] * spread[kCp] * spread[kTp];
  };
  const bool declared_context = mesh.source == "declared" && mesh.size(kEp) == 1 && only(kCp);
  if (use.kind == GroupUse::kExpert && !declared_context) {
    role.axis = kEp;
  } else if (use.kind == GroupUse::kEvenAllToAll && !only(kCp)) {
    role.axis = mesh.size(kEp) == group.size() ? kEp : kNoAxis;
  } else if (spread[kPp] > 1) {
    role.axis = only(kPp) ? kPp : kNoAxis;
    role.embedding = only(kPp) && use.kind == GroupUse::kData;
  } else if (only(kTp) || (use.kind == GroupUse::kTensor && mesh.source != "declared")) {
    // Copies of experts may be laid over the tensor ranks.
    role.axis = use.kind == GroupUse::kData && group.size() < mesh.size(kTp) ? kDp : kTp;
  } else if (only(kCp) && (use.kind != GroupUse::kData || mesh.size(kDp) > 1)) {
    role.axis = kCp;
  } else if (use.kind == GroupUse::kData || (spread[kDp] > 1 && spread[kTp] == 1)) {
    role.axis = kDp;
  }
  return role;
}

}  // namespace

// A forward pass takes one unit of time, and each half of a backward pass another.
std::optional<double> Layout::TheoreticalBubble() const {
  if (!mesh.known(kPp) || mesh.size(kPp) == 1 || microbatches == 0) return std::nullopt;
  const int for_each_stage = schedule.kind == Schedule::kZeroBubble ? 1 : schedule.kind == Schedule::kDualPipe ? 2 : 3;
  const double idle = for_each_stage * (mesh.size(kPp) - 1);
  return idle / (3.0 * microbatches * chunks + idle);
}

absl::StatusOr<WithWarnings<Layout>> FindLayout(const RecordedJob& job, std::span<const RankTraffic> traffic,
                                                bool has_steps) {
  const std::vector<GroupUse> uses = FindGroupUses(job, traffic);
  NDT_ASSIGN_OR_RETURN(WithWarnings<Mesh> chosen, ChooseMesh(job, traffic, uses));
  const Mesh& mesh = chosen.value;
  Layout layout{mesh, job.MissingRanks(mesh.world_size)};
  for (const Rank& rank : job.ranks) layout.stages.push_back(mesh.Coordinate(rank.rank, kPp));
  for (size_t group = 0; group < uses.size(); ++group)
    layout.group_roles.push_back(RoleOf(job.groups[group], uses[group], mesh));
  if (has_steps) {
    const Microbatching found = FindMicrobatching(job, mesh, traffic, uses);
    layout.microbatches = found.microbatches, layout.chunks = found.chunks, layout.schedule = found.schedule;
  }
  return WithWarnings<Layout>{std::move(layout), std::move(chosen.warnings)};
}

}  // namespace ndtrace
