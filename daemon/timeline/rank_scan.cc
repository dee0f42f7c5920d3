#include "daemon/timeline/rank_scan.h"

#include <algorithm>
#include <numeric>

#include "base/status.h"
#include "daemon/timeline/summary.h"

namespace ndtrace {
namespace {

// FindSteps tells a whole step from a cut one by comparing it with others.
constexpr size_t kFewestStepsOfStretch = 6;

// Gives the step of a stretch's span, or -1. It is asked in ascending order.
struct StepFinder {
  int operator()(size_t span) const {
    while (step < steps.size() && steps[step].end_span <= first_span + span) ++step;
    return step < steps.size() && steps[step].first_span <= first_span + span ? step : -1;
  }

  const StepList& steps;
  size_t first_span = 0;
  mutable size_t step = 0;
};

// Appends those of a stretch's steps that earlier stretches, which reach to the span `done`, did not have.
void AppendNewSteps(const StepBounds& found, uint32_t first_span, uint32_t done, StepBounds& bounds) {
  for (StepBounds::Step step : found.steps) {
    step.first_span += first_span;
    step.end_span += first_span;
    if (std::midpoint(step.first_span, step.end_span) < done) continue;
    step.first_span = std::max(step.first_span, done);
    if (bounds.steps.empty()) step.before.reset();
    if (step.before) step.before->first_span += first_span, step.before->end_span += first_span;
    bounds.steps.push_back(step);
  }
}

absl::StatusOr<RankScan> ScanSummary(const RecordedJob& job, const Rank& rank, const RankClock& clock,
                                     MatchTable& table) {
  NDT_ASSIGN_OR_RETURN(const SummaryRows summary, SummaryRows::Read(rank, clock, DigestWindow::kStructure));
  RankScan scan{StepsOfSummary(rank.digest.summary->head, clock)};
  const StepBounds by_row = summary.ByRow(scan.bounds);
  const Digest& rows = summary.rows;
  scan.traffic = MeasureTraffic(job, rank, rows, FindDeclarations(rows, /*use_ranges=*/true), by_row);
  table.Add(job, rank, clock, rows, {0, rows.spans.size()}, StepFinder{by_row.steps}, scan.shared_steps);
  for (const SpanOperation& operation : rows.operations) {
    const auto group = rank.group_of.find(operation.communicator);
    if (operation.has(SpanOperation::kMatchedOnHost) && group != rank.group_of.end() &&
        job.groups[group->second].members.front() == rank.rank) {
      scan.matched_on_host += rows.spans[operation.span].count();
    }
  }
  return scan;
}

}  // namespace

// Each stretch leaves its last step, which may be cut, to the next. That one begins a step earlier still, so that it
// finds the same bounds.
absl::StatusOr<RankScan> ScanRank(const RecordedJob& job, const Rank& rank, const RankClock& clock, MatchTable& table) {
  if (rank.digest.summary != nullptr) return ScanSummary(job, rank, clock, table);
  RankScan scan;
  DigestWindow window(rank.digest, clock.to_job);
  for (size_t done = 0, wanted = job.options.stretch_spans;;) {
    NDT_RETURN_IF_ERROR(window.Fill(wanted));
    const Digest& rows = window.rows();
    const std::vector<Declaration> declarations = FindDeclarations(rows, !job.options.ignore_ranges);
    StepBounds found = FindSteps(rows, declarations, job.capabilities.continuous_time);
    const bool has_steps = !scan.bounds.steps.empty();
    if (has_steps && found.source != scan.bounds.source) found.steps.clear();
    if (!window.at_end()) {
      const bool enough =
          found.steps.size() >= kFewestStepsOfStretch && window.passed() + found.steps.end()[-2].first_span >= done;
      // What repeats within a short stretch may be the layers of a longer step, and it takes many steps to tell their
      // kinds.
      const bool long_enough = rows.spans.size() >= job.options.most_stretch_spans;
      if (enough ? !long_enough && (found.source == "period" || found.steps.back().kind != StepKind::kTrain)
                 : !long_enough || !found.steps.empty()) {
        wanted = 2 * rows.spans.size();
        continue;
      }
      if (enough) found.steps.pop_back();
    }
    if (!has_steps && (done == 0 || !found.steps.empty())) {
      scan.bounds = {found.source, {}, found.known_to_be_whole};
      scan.traffic = MeasureTraffic(job, rank, rows, declarations, found);
    }
    AppendNewSteps(found, window.passed(), done, scan.bounds);
    const bool to_the_end = window.at_end() || found.steps.empty() || scan.bounds.steps.empty();
    const size_t end = to_the_end ? window.passed() + rows.spans.size() : scan.bounds.steps.back().end_span;
    table.Add(job, rank, clock, rows, {done - window.passed(), end - window.passed()},
              StepFinder{scan.bounds.steps, window.passed()}, scan.shared_steps);
    done = end;
    if (window.at_end()) return scan;
    window.Take(to_the_end ? rows.spans.size() : found.steps.back().first_span);
    wanted = std::max(job.options.stretch_spans, window.rows().spans.size() + 1);
  }
}

}  // namespace ndtrace
