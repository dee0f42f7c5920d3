#include "daemon/analysis/diff.h"

#include <iostream>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "base/status.h"
#include "base/system.h"
#include "cli/commands.h"
#include "daemon/output/export/trace_file.h"
#include "daemon/output/page/html.h"
#include "daemon/output/render.h"

namespace ndtrace {
namespace {

// One long step, such as a checkpoint, fails nothing. Several do, through the mean.
absl::StatusOr<int> CheckGrowth(const Diff& diff, double limit) {
  if (diff.unit == Diff::kMismatched || diff.step.median.before_ns <= 0 || diff.step.median.after_ns <= 0) {
    return absl::FailedPreconditionError("--fail-above cannot pass, as the captures' times cannot be compared");
  }
  bool uncertain = false;
  for (const Diff::Times& times : diff.kinds.empty() ? std::vector{diff.step} : diff.kinds) {
    const bool has_tail = times.outcome == Diff::Times::kTail;
    const Diff::Change& change = has_tail && times.mean.growth_share() > limit ? times.mean : times.median;
    if (change.growth_share() <= limit) continue;
    if (!has_tail && times.outcome != Diff::Times::kShifted) {
      uncertain = true;
      continue;
    }
    PrintMessage("ndtrace-cli", absl::StrFormat("the %s time rose by %.3g%%, which is above %g%%", change.name,
                                                100 * change.growth_share(), 100 * limit));
    return kExitFound;
  }
  if (!uncertain) return 0;
  return absl::FailedPreconditionError(
      "--fail-above cannot pass: the time rose by more, but the steps' variation could explain that; record more "
      "steps");
}

}  // namespace

absl::StatusOr<double> ParsePercentage(const std::string& text) {
  double percent = 0;
  if (text.ends_with('%') && absl::SimpleAtod(text.substr(0, text.size() - 1), &percent) && percent >= 0 &&
      percent <= 1e6) {
    return percent / 100;
  }
  return absl::InvalidArgumentError("give a percentage, such as 3%");
}

absl::StatusOr<int> RunDiff(const DiffOptions& options) {
  TraceFile page;  // Opened first, so that a bad path fails before the long analysis.
  if (!options.html.empty()) NDT_RETURN_IF_ERROR(page.Open(options.html));
  NDT_ASSIGN_OR_RETURN(const Timeline before, Timeline::Open(options.before, {}));
  NDT_ASSIGN_OR_RETURN(const Timeline after, Timeline::Open(options.after, {}));
  NDT_ASSIGN_OR_RETURN(const Report report_before, Analyse(before));
  NDT_ASSIGN_OR_RETURN(const Report report_after, Analyse(after));
  const Diff diff = Compare({before, report_before}, {after, report_after});
  if (!options.html.empty()) {
    NDT_ASSIGN_OR_RETURN(const std::string html, RenderHtml(diff, {before, report_before}, {after, report_after}));
    page.Append(html);
    NDT_RETURN_IF_ERROR(page.Commit());
  }
  std::cout << (options.json ? RenderJson(diff) : RenderText(diff)) << std::flush;
  return options.fail_above ? CheckGrowth(diff, *options.fail_above) : 0;
}

}  // namespace ndtrace
