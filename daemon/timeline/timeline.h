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
#include "daemon/timeline/host_matches.h"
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
  // The same in bounded memory; see StretchReader. With a `first_step`, what comes before that is left out.
  absl::Status ForEachStretch(size_t index, absl::FunctionRef<void(const RankTimeline&)> visit,
                              std::optional<int> first_step = {}) const;
  // The same sums, passes and steps from fewer spans, where the rank has a summary.
  absl::Status ForEachSummarisedStretch(size_t index, absl::FunctionRef<void(const RankTimeline&)> visit) const;
  // All the rank's steps. Those that the job does not count have the number -1.
  std::vector<RankStep> StepsOfRank(size_t index) const;

  // Nothing for a kernel that is not matched on all its ranks, or whose sizes are impossible.
  std::optional<Bandwidth> BandwidthOf(const RankTimeline& rank, size_t span) const;

  const RankClock& ClockOf(const Rank& rank) const { return clocks[rank.index]; }

  std::vector<RankClock> clocks;  // By rank.
  std::vector<std::string> warnings;
  std::unique_ptr<HostMatches> host_matches = std::make_unique<HostMatches>();
};

// Reads a rank as stretches of whole steps. A range may be in several, with the work that each has.
class StretchReader {
 public:
  // No stretch but the last has fewer than `least_spans`.
  StretchReader(const Timeline& timeline, size_t index, size_t least_spans = 0);

  // Before the first Next. It moves to the beginning of that step of the job, if the rank has it.
  absl::Status SkipTo(int step);
  // There is at least one.
  absl::StatusOr<RankTimeline> Next();
  bool at_end() const { return begun_ && window_.at_end(); }

 private:
  const Timeline& timeline_;
  const Rank& rank_;
  const size_t least_spans_;
  const std::vector<RankStep> steps_;
  DigestWindow window_;
  size_t next_step_ = 0;
  bool begun_ = false;
};

}  // namespace ndtrace
