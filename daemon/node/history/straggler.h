#pragma once

// Infers a straggler from the ledgers alone. They have the times at which hosts enqueue, and nothing of the GPUs.
//
// To enqueue later than a peer is no fault, since hosts run ahead of their GPUs by different amounts. So a rank counts
// as waiting for another only while both pause, the first has enqueued a collective that the second has not, and the
// first stays paused until the second has caught up. A straggler is a rank that its peers so wait for in nearly every
// step.

#include <span>

#include "daemon/node/jobs/queries.h"
#include "proto/history.pb.h"

namespace ndtrace {

// With fewer, batches of uneven length would now and then make a rank seem steadily last.
inline constexpr uint32_t kFewestStepsForStraggler = 16;

struct TimedEnqueues {
  const pb::RankEnqueues* rank = nullptr;
  int64_t taken_ns = 0;  // When it was described, on a clock that all ranks share,
  int64_t error_ns = 0;  // to within this.
};

pb::StragglerCheck FindStraggler(std::span<const TimedEnqueues> ranks, uint32_t world_size,
                                 uint32_t fewest_steps = kFewestStepsForStraggler);
pb::StragglerCheck StragglerCannotBeTold(const std::string& reason);

// This host's share of what FindStraggler needs.
absl::StatusOr<pb::HostEnqueues> DescribeEnqueues(const JobTable& jobs, const Caller& caller,
                                                  const pb::JobSelector& selector);

}  // namespace ndtrace
