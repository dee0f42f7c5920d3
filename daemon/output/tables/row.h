#pragma once

// Walks through one rank's rows of each table. The columns of schema.h take their values from these.

#include <cstdint>
#include <optional>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "daemon/analysis/breakdown/profile.h"
#include "daemon/output/export/call_sites.h"
#include "daemon/output/tables/source.h"
#include "daemon/timeline/rank_counters.h"

namespace ndtrace {

// Valid until the next row is made.
struct TableRow {
  const TableSource& source;
  size_t index;  // In Timeline::ranks.
  const RankTimeline* data = nullptr;

  // On job time. A duration is on the rank's own clock, as in a report.
  std::optional<JobTime> launch_ns;
  std::optional<JobTime> start_ns;
  int64_t duration_ns = 0;

  int step = -1;
  const StepProfile* profile = nullptr;  // Set in the table of steps.

  SpanLabel label;
  bool labelled = false;
  std::optional<size_t> kernel;  // The span of a communication kernel.
  const Pass* pass = nullptr;
  size_t operation = 0;  // In Digest::operations.

  const RankCounter* counter = nullptr;
  size_t counter_sample = 0;

  const Work* work = nullptr;
  std::string_view kind;
  std::string_view name;

  const CallSiteIndex::Site* site = nullptr;  // Or a sample's stack.
  const StackSample* sample = nullptr;
  const Range* range = nullptr;
  const ProjectedRange* projected = nullptr;  // The GPU work that the range launched.

  const Timeline& timeline() const { return source.timeline; }
  const Rank& rank() const { return source.timeline.ranks[index]; }
  const RankClock& clock() const { return timeline().ClockOf(rank()); }
  const pb::DigestHead& head() const { return rank().head(); }
};

// Returns false if no more rows are wanted.
using TakeRow = absl::FunctionRef<bool(const TableRow&)>;

absl::Status ReadRankRow(TableSource& source, size_t index, TakeRow take);
absl::Status ReadStepRows(TableSource& source, size_t index, TakeRow take);
absl::Status ReadPhaseRows(TableSource& source, size_t index, TakeRow take);
absl::Status ReadOperationRows(TableSource& source, size_t index, TakeRow take);
absl::Status ReadRangeRows(TableSource& source, size_t index, TakeRow take);
absl::Status ReadStackRows(TableSource& source, size_t index, TakeRow take);
absl::Status ReadCounterRows(TableSource& source, size_t index, TakeRow take);
// It holds the rank's digest in memory, and only a few thousand of its kernels.
absl::Status ReadKernelRows(TableSource& source, size_t index, TakeRow take);

}  // namespace ndtrace
