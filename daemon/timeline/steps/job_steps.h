#pragma once

// Lines up the ranks' own steps, to give those of the job.

#include <string>
#include <vector>

#include "daemon/timeline/job/warnings.h"
#include "daemon/timeline/matching/match_table.h"
#include "daemon/timeline/steps/rank_steps.h"

namespace ndtrace {

// A step that was recorded whole.
struct JobStep {
  JobTime start_ns{};       // The earliest over the ranks.
  JobTime end_ns{};         // The latest.
  int64_t duration_ns = 0;  // The median.
  StepKind kind = StepKind::kTrain;
  bool warm_up = false;
  // Some ranks began it while others were still in the interlude before it, and then waited for those.
  bool overlaps_interlude = false;
  bool chosen = true;  // See ChooseSteps.

  // Whether it counts in the step time, the breakdown and the findings.
  bool steady() const { return chosen && !warm_up && !overlaps_interlude; }
};

// Time between two steps that belongs to neither.
struct Interlude {
  InterludeKind kind = InterludeKind::kOther;
  int after_step = 0;
  JobTime start_ns{};
  JobTime end_ns{};
};

struct JobSteps {
  std::vector<JobStep> steps;
  std::vector<Interlude> interludes;    // In order of time.
  std::string step_source = "none";     // As StepBounds::source.
  std::vector<StepBounds> step_bounds;  // By rank.
  std::vector<int> step_shifts;         // By rank: what to add to its own number for a step to get the job's.

  // The place in `steps` of a rank's own step, or -1 if the job does not count it.
  int JobStepOf(int rank_index, int own_step) const {
    const int step = own_step + step_shifts[rank_index];
    return step >= 0 && step < steps.size() ? step : -1;
  }
};

// Makes these steps, which are ascending and at least one, the only steady ones. All steps keep their numbers.
absl::StatusOr<JobSteps> ChooseSteps(JobSteps all, std::span<const int> numbers);

// Both lists go by rank.
WithWarnings<JobSteps> AlignSteps(const RecordedJob& job, std::vector<StepBounds> bounds,
                                  std::span<const SharedStepCounts> shared_steps);

}  // namespace ndtrace
