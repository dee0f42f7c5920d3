#pragma once

// A summary is a digest that its host has shortened, for the report on a large job.
//
// Most of such a job's operations are tensor-parallel ones among the GPUs of one host. The host matches those itself,
// and finds each rank's steps. It then merges a run of compute and such operations into one compute span, followed by
// one span for each kind and size of operation, which has the sums of their times and waits. All other spans stay as
// they are. So each step's costs stay exact, and so does the matching across hosts.

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "daemon/timeline/matching/match_table.h"
#include "daemon/timeline/steps/step_bounds.h"

namespace ndtrace {

// Raise this when the same digests would give another summary.
inline constexpr uint32_t kSummaryMethod = 2;

// Leaves summaries only to the ranks of a large job, and only to hosts on which every rank has a sound one.
RecordedJob WithUsableSummaries(RecordedJob job);

// `bounds` are on job time, and a head is on the process's.
pb::SummaryHead SummaryHeadOf(const StepBounds& bounds, const RankClock& clock);
StepBounds StepsOfSummary(const pb::SummaryHead& head, const RankClock& clock);

// A rank's summary on job time.
struct SummaryRows {
  static absl::StatusOr<SummaryRows> Read(const Rank& rank, const RankClock& clock, DigestWindow::Detail detail);

  // The first row that stands for this span of the digest, or for later ones.
  uint32_t RowOf(uint32_t span) const;
  StepBounds ByRow(StepBounds bounds) const;
  // Fills in the matches of the operations that the host has matched. All count as waits for their group's first rank.
  void AddHostMatches(const RecordedJob& job, std::vector<Match>& matches) const;

  Digest rows;
  std::vector<uint64_t> first_spans;  // By row.
};

}  // namespace ndtrace
