#include "daemon/timeline/rank_scan.h"

#include <algorithm>
#include <numeric>

#include "base/status.h"

namespace ndtrace {
namespace {

// FindSteps tells a whole step from a cut one by comparing it with others.
constexpr size_t kFewestStepsOfStretch = 6;

// Appends those of a stretch's steps that earlier stretches, which reach to the span `done`, did not have.
void AppendNewSteps(const StepBounds& found, uint32_t first_span, uint32_t done, StepBounds& bounds) {
  for (StepBounds::Step step : found.steps) {
    step.first_span += first_span;
    step.end_span += first_span;
    if (std::midpoint(step.first_span, step.end_span) < done) continue;
    step.first_span = std::max(step.first_span, done);
    if (step.before) step.before->first_span += first_span, step.before->end_span += first_span;
    bounds.steps.push_back(step);
  }
}

}  // namespace

// Each stretch leaves its last step, which may be cut, to the next. That one begins a step earlier still, so that it
// finds the same bounds.
absl::StatusOr<RankScan> ScanRank(const RecordedJob& job, const Rank& rank, const RankClock& clock, MatchTable& table) {
  RankScan scan;
  DigestWindow window(rank.digest, clock.to_job);
  for (size_t done = 0, wanted = job.options.stretch_spans;;) {
    NDT_RETURN_IF_ERROR(window.Fill(wanted));
    const Digest& rows = window.rows();
    const std::vector<Declaration> declarations = FindDeclarations(rows, !job.options.ignore_ranges);
    StepBounds found = FindSteps(rows, declarations, job.capabilities.continuous_time);
    if (done > 0 && found.source != scan.bounds.source) found.steps.clear();
    if (!window.at_end()) {
      // What repeats within a stretch may be the layers of a longer step, and it takes all steps to tell their kinds.
      if (found.source == "period" || found.steps.size() < kFewestStepsOfStretch ||
          found.steps.back().kind != StepKind::kTrain || window.passed() + found.steps.end()[-2].first_span < done) {
        wanted = 2 * rows.spans.size();
        continue;
      }
      found.steps.pop_back();
    }
    if (done == 0) {
      scan.bounds = {found.source, {}, found.known_to_be_whole};
      scan.traffic = MeasureTraffic(job, rank, rows, declarations, found);
    }
    AppendNewSteps(found, window.passed(), done, scan.bounds);
    const size_t end = window.at_end() ? window.passed() + rows.spans.size() : scan.bounds.steps.back().end_span;
    const std::vector<StepBounds::Step>& steps = scan.bounds.steps;
    size_t step = 0;
    const auto step_of = [&](size_t span) -> int {
      while (step < steps.size() && steps[step].end_span <= window.passed() + span) ++step;
      return step < steps.size() && steps[step].first_span <= window.passed() + span ? step : -1;
    };
    table.Add(job, rank, clock, rows, {done - window.passed(), end - window.passed()}, step_of, scan.shared_steps);
    done = end;
    if (window.at_end()) return scan;
    window.Take(found.steps.back().first_span);
    wanted = std::max(job.options.stretch_spans, window.rows().spans.size() + 1);
  }
}

}  // namespace ndtrace
