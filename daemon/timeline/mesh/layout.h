#pragma once

// How the job is parallelised: its mesh, declared or inferred, and what follows from that.

#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "daemon/timeline/job/warnings.h"
#include "daemon/timeline/mesh/mesh.h"
#include "daemon/timeline/mesh/schedule.h"
#include "daemon/timeline/mesh/traffic.h"

namespace ndtrace {

struct GroupRole {
  Axis axis = kNoAxis;     // What its collectives serve.
  bool embedding = false;  // It joins the first and last stage.
};

struct Layout {
  Mesh mesh;  // Its world_size counts missing ranks too.
  std::vector<GlobalRank> missing_ranks;
  std::vector<int> stages;             // By rank: its coordinate on the pp axis, or -1.
  std::vector<GroupRole> group_roles;  // By group.
  int microbatches = 0;                // 0 if unknown.
  int chunks = 1;                      // Model chunks on each rank of a pipeline.
  Schedule schedule;

  // The share of a step that the schedule leaves idle, if all stages take equal times and transfers none.
  std::optional<double> TheoreticalBubble() const;
};

// `traffic` goes by rank. Fails if a declared mesh contradicts the job.
absl::StatusOr<WithWarnings<Layout>> FindLayout(const RecordedJob& job, std::span<const RankTraffic> traffic,
                                                bool has_steps);

}  // namespace ndtrace
