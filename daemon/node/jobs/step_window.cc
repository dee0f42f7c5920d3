#include "daemon/node/jobs/step_window.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/text.h"

namespace ndtrace {
namespace {

// Fewer steps than this are recorded and skipped by the reader, which counts exactly.
constexpr uint64_t kFewestUnrecordedSteps = 10;
constexpr uint64_t kFewestStepsToPostpone = 4;
// This leaves time for the ledger to reach the daemon, and for the directive to reach the agents.
constexpr int64_t kBeginAheadNs = kSecond;
constexpr uint64_t kBeginAheadSteps = 3;
constexpr int64_t kSilentLedgerNs = 10 * kSecond;
constexpr int64_t kSilentLedgerSteps = 5;
// A step's microbatches are seldom this long together.
constexpr int64_t kTrustedPeriodSpanNs = 15 * kSecond;

uint64_t StepsAhead(const StepProgress& progress) {
  return kBeginAheadSteps + kBeginAheadNs / std::max<int64_t>(progress.step_ns, 1);
}

}  // namespace

bool StepCount::trusted() const { return steps > 0 && (!by_period || span_ns >= kTrustedPeriodSpanNs); }

StepProgress StepWindow::Corrected(StepProgress progress) const {
  // A larger count that is no multiple of the period includes operations that the ledger does not see.
  if (progress.period == 0 || step_operations == 0 ||
      (step_operations > progress.period && step_operations % progress.period != 0)) {
    return progress;
  }
  const double scale = static_cast<double>(step_operations) / progress.period;
  progress.step_ns = std::min<double>(progress.step_ns * scale, kMaxDuration);
  progress.period = step_operations;
  return progress;
}

uint32_t StepWindow::StepsLeftToSkip() const {
  if (!postponed || waiting) return length.skip_steps;
  return length.skip_steps - std::min<uint64_t>(length.skip_steps, unrecorded + 1);
}

bool StepWindow::CanPostpone(const StepProgress& progress, uint64_t passed) const {
  return progress.steps() >= kFewestStepsToPostpone && progress.step_ns != 0 &&
         passed + StepsAhead(progress) + kFewestUnrecordedSteps <= length.skip_steps;
}

bool StepWindow::MustBegin(const StepProgress& progress, HostTime now) const {
  if (progress.period == 0 || now - last_step_at >= std::max(kSilentLedgerNs, kSilentLedgerSteps * progress.step_ns)) {
    return true;
  }
  return unrecorded + (progress.step_ns != 0 ? StepsAhead(progress) : kBeginAheadSteps) >= length.skip_steps;
}

bool StepWindow::HasEnoughSteps(const StepCount& count, const StepProgress& progress, size_t processes) const {
  // The last step may only seem whole, and another rank may lack the first.
  const uint64_t spare = length.steps == 0 ? 0 : processes > 1 ? 2 : 1;
  const uint64_t needed = std::max<uint64_t>(uint64_t{StepsLeftToSkip()} + length.steps + spare, 1);
  if (count.steps < needed || !count.trusted()) return false;
  return !count.by_period || count.span_ns / static_cast<int64_t>(needed) >= progress.step_ns;
}

std::string StepWindow::SkipNote() const {
  if (waiting) {
    return absl::StrCat("Nothing was recorded: only about ", unrecorded, " of the ", Plural(length.skip_steps, "step"),
                        " to skip had passed.");
  }
  return absl::StrCat("About ", unrecorded, " of the ", Plural(length.skip_steps, "skipped step"),
                      " went unrecorded. They were counted from the repetition of NCCL operations, so the first step "
                      "shown may not be exactly the one asked for.");
}

std::string StepWindow::LimitNote(int64_t length_ns) const {
  const std::string ended = absl::StrCat("the default limit ended the recording after ", FormatDuration(length_ns));
  if (!problem.empty()) return absl::StrCat("Steps could not be counted (", problem, "), so ", ended, ".");
  if (counted > 0) return absl::StrCat("No more than ", Plural(counted, "step"), " could be found, so ", ended, ".");
  return absl::StrCat("No steps could be found, so ", ended,
                      ". Use --duration, or put an NVTX range named `step` around each step.");
}

}  // namespace ndtrace
