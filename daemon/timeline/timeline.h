#pragma once

// A job's timeline: all ranks on one clock, with their operations matched, their steps, mesh and phases.
//
// It is the results of a chain of stages, one a folder: job/, matching/, steps/ and mesh/. Each takes the earlier
// results and returns a new one. The last stage, phases/, runs on a rank's spans when they are asked for, so memory
// grows with the number of matched operations, not with that of kernels or spans.

#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "daemon/timeline/job/job.h"
#include "daemon/timeline/mesh/layout.h"
#include "daemon/timeline/phases/rank_timeline.h"
#include "daemon/timeline/steps/job_steps.h"

namespace ndtrace {

// In bytes a second, as nccl-tests defines them, for a kernel's operations together.
struct Bandwidth {
  double algorithm = 0;
  double bus = 0;
};

struct Timeline : RecordedJob, Matching, JobSteps, Layout {
  // Fails if the capture holds no rank, or the declared mesh contradicts it.
  static absl::StatusOr<Timeline> Build(Capture capture, const TimelineOptions& options);
  static absl::StatusOr<Timeline> Open(const std::filesystem::path& folder, const TimelineOptions& options);

  // Thread-safe.
  absl::StatusOr<RankTimeline> Load(size_t index) const;
  // The same in bounded memory, as stretches of whole steps. A range may be in several, with the work that each has.
  absl::Status ForEachStretch(size_t index, absl::FunctionRef<void(const RankTimeline&)> visit) const;

  // Nothing for a kernel that is not matched on all its ranks.
  std::optional<Bandwidth> BandwidthOf(const RankTimeline& rank, size_t span) const;

  const RankClock& ClockOf(const Rank& rank) const { return clocks[rank.index]; }

  std::vector<RankClock> clocks;  // By rank.
  std::vector<std::string> warnings;
};

}  // namespace ndtrace
