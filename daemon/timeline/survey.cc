#include "daemon/timeline/survey.h"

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
    bounds.steps.push_back(step);
  }
}

}  // namespace

// Each stretch leaves its last step, which may be cut, to the next. That one begins a step earlier still, so that it
// finds the same bounds.
absl::StatusOr<RankSurvey> SurveyRank(const Timeline& timeline, size_t index, MatchTable& table) {
  const Rank& rank = timeline.ranks[index];
  const bool sampled = timeline.capture.parts[rank.part].manifest.sampled_steps();
  RankSurvey survey;
  DigestWindow window(rank.digest, rank.clock.to_job);
  for (size_t done = 0, wanted = timeline.options.stretch_spans;;) {
    NDT_RETURN_IF_ERROR(window.Fill(wanted));
    const Digest& rows = window.rows();
    const std::vector<Declaration> declarations = FindDeclarations(rows, !timeline.options.ignore_ranges);
    StepBounds found = FindSteps(rows, declarations, sampled);
    if (done > 0 && found.source != survey.bounds.source) found.steps.clear();
    if (!window.at_end()) {
      // What repeats within a stretch may be the layers of a longer step.
      if (found.source == "period" || found.steps.size() < kFewestStepsOfStretch ||
          window.passed() + found.steps.end()[-2].first_span < done) {
        wanted = 2 * rows.spans.size();
        continue;
      }
      found.steps.pop_back();
    }
    if (done == 0) {
      survey.bounds.source = found.source;
      survey.traffic = MeasureTraffic(timeline, rank, rows, declarations, found);
    }
    AppendNewSteps(found, window.passed(), done, survey.bounds);
    const size_t end = window.at_end() ? window.passed() + rows.spans.size() : survey.bounds.steps.back().end_span;
    table.Add(timeline, index, window, {std::exchange(done, end), end}, survey.bounds, survey.votes);
    if (window.at_end()) return survey;
    window.Take(found.steps.back().first_span);
    wanted = std::max(timeline.options.stretch_spans, window.rows().spans.size() + 1);
  }
}

}  // namespace ndtrace
