#include "tests/sim/grid.h"

#include <algorithm>

namespace ndtrace::sim {
namespace {

struct Dimension {
  int size;
  int stride;

  int of(int rank) const { return rank / stride % size; }
};

Dimension DimensionOf(const Layout& layout, Axis axis) {
  const int inner = layout.tp * layout.cp;
  switch (axis) {
    case kPp:
      return {layout.pp, layout.dp_outermost ? inner : inner * layout.dp};
    case kDp:
      return {layout.dp, layout.dp_outermost ? inner * layout.pp : inner};
    case kCp:
      return {layout.cp, layout.tp};
    case kEp:
      return {layout.ep, layout.framework == Framework::kTorchtitan ? 1 : layout.tp};
    default:
      return {layout.tp, 1};
  }
}

// The ranks that differ from `rank` only along these.
std::vector<int> Across(int rank, std::initializer_list<Dimension> dimensions) {
  std::vector<int> ranks = {rank};
  for (const Dimension& dimension : dimensions) {
    std::vector<int> wider;
    for (const int each : ranks) {
      for (int i = 0; i < dimension.size; ++i) wider.push_back(each + (i - dimension.of(each)) * dimension.stride);
    }
    ranks = std::move(wider);
  }
  std::ranges::sort(ranks);
  return ranks;
}

}  // namespace

int CoordinateOf(const Layout& layout, int rank, Axis axis) { return DimensionOf(layout, axis).of(rank); }

int Neighbour(const Layout& layout, int rank, Axis axis, int steps) {
  const Dimension dimension = DimensionOf(layout, axis);
  const int to = (dimension.of(rank) + steps + dimension.size) % dimension.size;
  return rank + (to - dimension.of(rank)) * dimension.stride;
}

std::vector<int> MembersOf(const Layout& layout, int rank, Role role) {
  const auto along = [&](Axis axis) { return DimensionOf(layout, axis); };
  const Dimension shards = {layout.dp / layout.replicas, along(kDp).stride};
  switch (role) {
    case kTensorGroup:
      return Across(rank, {along(kTp)});
    case kContextGroup:
      return Across(rank, {along(kCp)});
    case kGradientGroup:
      return Across(rank, {shards, along(kCp)});
    case kReplicaGroup:
      return Across(rank, {{layout.replicas, shards.stride * shards.size}});
    case kLossGroup:
      return Across(rank, {along(kDp), along(kCp)});
    case kExpertGroup:
      return Across(rank, {along(kEp)});
    case kExpertGradientGroup: {
      const int stride = along(kEp).stride * layout.ep;
      return Across(rank, {{layout.world_size() / layout.pp / stride, stride}});
    }
    case kPipelineGroup:
      return Across(rank, {along(kPp)});
    case kPreviousPair:
    case kNextPair: {
      const int other = Neighbour(layout, rank, kPp, role == kNextPair ? 1 : -1);
      return {std::min(rank, other), std::max(rank, other)};
    }
    case kEmbeddingGroup: {
      const std::vector<int> stages = Across(rank, {along(kPp)});
      return {stages.front(), stages.back()};
    }
    case kModelGroup:
      return Across(rank, {along(kPp), along(kTp)});
    default:
      return Across(rank, {{layout.world_size(), 1}});
  }
}

}  // namespace ndtrace::sim
