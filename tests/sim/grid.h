#pragma once

// Where a layout puts its ranks and communicators. This is the truth that inferred meshes are held against, so it
// shares no code with them.

#include <cstdint>
#include <vector>

#include "daemon/timeline/mesh/mesh.h"
#include "tests/sim/config.h"

namespace ndtrace::sim {

// What a communicator is to one of its members.
enum Role : uint8_t {
  kWorldGroup,
  kTensorGroup,
  kContextGroup,
  kGradientGroup,  // dp x cp; with HSDP, the part that shards.
  kReplicaGroup,   // With HSDP, the rest.
  kLossGroup,      // dp x cp, where the gradient group is not that.
  kExpertGroup,
  kExpertGradientGroup,
  kPipelineGroup,
  kPreviousPair,
  kNextPair,
  kEmbeddingGroup,
  kModelGroup,  // pp x tp.
  kRoleCount,
};

int CoordinateOf(const Layout& layout, int rank, Axis axis);

// The rank `steps` further along pp or cp, wrapping round.
int Neighbour(const Layout& layout, int rank, Axis axis, int steps);

// In ascending order, which is that of their ranks in the communicator.
std::vector<int> MembersOf(const Layout& layout, int rank, Role role);

}  // namespace ndtrace::sim
