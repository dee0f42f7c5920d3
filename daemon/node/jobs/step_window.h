#pragma once

// Recordings whose length is given in steps. The daemon only records enough; readers cut the capture to the steps that
// the manifest names.

#include <cstdint>
#include <string>

#include "base/clock.h"
#include "base/times.h"
#include "daemon/digest/step_counter.h"
#include "proto/control.h"

namespace ndtrace {

// How far ahead a recording's start and stop are set, so that every agent hears of them in time.
inline constexpr int64_t kLeadNs = 300 * kMillisecond;

// The whole steps that one process has recorded so far.
struct StepCount {
  uint64_t instance = 0;
  uint64_t steps = 0;
  int64_t span_ns = 0;      // From the first one's start to the last one's end.
  uint64_t operations = 0;  // In the median step, counting only those that a StepCounter counts.
  bool by_period = false;   // They were inferred from repetition, and may prove to be microbatches of one step.

  bool trusted() const;
};

// To skip many steps, a recording is postponed: agents record nothing while the steps are counted in their ledgers.
struct StepWindow {
  RecordingLength length;
  bool counting = false;         // The recording does not hold enough steps yet.
  bool postponed = false;        // It was postponed.
  bool waiting = false;          // It was postponed, and has not begun yet.
  uint64_t unrecorded = 0;       // How many steps passed before it began, as inferred.
  HostTime last_step_at{};       // When `unrecorded` last rose.
  uint64_t counted = 0;          // How many steps were recorded at the latest count.
  uint64_t step_operations = 0;  // StepCount::operations, once that can be trusted.
  HostTime next_count_at{};
  std::string problem;  // Why the latest count failed.

  // The ledger's progress, with the step length that the recorded kernels show, which is more reliable.
  StepProgress Corrected(StepProgress progress) const;
  // How many steps readers must still skip. The recording begins inside a step, which they will not find whole.
  uint32_t StepsLeftToSkip() const;
  // Whether enough steps remain to be skipped, after `passed`, to make postponing worthwhile.
  bool CanPostpone(const StepProgress& progress, uint64_t passed) const;
  // Whether recording must begin now to catch the first wanted step, or because the ledger shows no more steps.
  bool MustBegin(const StepProgress& progress, HostTime now) const;
  bool HasEnoughSteps(const StepCount& count, const StepProgress& progress, size_t processes) const;

  // These are notes for the manifest.
  std::string SkipNote() const;
  std::string LimitNote(int64_t length_ns) const;
};

}  // namespace ndtrace
