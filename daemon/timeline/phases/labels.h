#pragma once

#include <vector>

#include "daemon/timeline/mesh/layout.h"
#include "daemon/timeline/phases/rank_timeline.h"

namespace ndtrace {

// `matches` go by operation. Of `steps`, those that the job does not count have the number -1.
RankTimeline LabelRank(const RecordedJob& job, const Layout& layout, const Rank& owner, Digest rows,
                       std::vector<Match> matches, std::span<const RankStep> steps);

}  // namespace ndtrace
