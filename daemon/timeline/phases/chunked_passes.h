#pragma once

// Passes under schedules with several chunks or a split backward. There, passes run together with no transfer between
// them, or even side by side, so they are counted off against the sends that follow them.

#include <vector>

#include "daemon/timeline/phases/pass_order.h"
#include "daemon/timeline/phases/rank_timeline.h"

namespace ndtrace {

struct ChunkedPass {
  Phase phase;
  ScheduledPass scheduled;  // Without a microbatch if the step does not have the passes that its schedule should.
  Pass::Gradients gradients = Pass::kAll;
  std::vector<uint32_t> spans;  // Its compute. Empty if no span's end parts it from its neighbour.
  JobTime start_ns{kMaxTime};   // Within a span, times are interpolated by kernels.
  JobTime end_ns{-kMaxTime};
};

// Spans `first` to `end` are a step up to its last backward work. Its transfers must have their phases already.
std::vector<ChunkedPass> FindChunkedPasses(const Layout& layout, int stage, const RankTimeline& rank, uint32_t first,
                                           uint32_t end);

}  // namespace ndtrace
