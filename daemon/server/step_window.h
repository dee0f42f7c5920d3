#pragma once

// Recordings whose length is given in steps. The daemon only records enough; readers cut the capture to the steps that
// the manifest names.

#include <cstdint>
#include <string>
#include <vector>

#include "daemon/digest/step_counter.h"
#include "proto/capture.pb.h"

namespace ndtrace {

inline constexpr uint32_t kMaxWindowSteps = 1'000'000'000;

// What a user asks for. With none of these, the daemon's limit ends the recording.
struct RecordingLength {
  uint32_t skip_steps = 0;
  // After the skipped steps, at most one of these.
  uint32_t steps = 0;
  int64_t duration_ns = 0;

  bool in_steps() const { return skip_steps != 0 || steps != 0; }
};

// The whole steps that one process has recorded so far.
struct StepCount {
  uint64_t instance = 0;
  uint64_t steps = 0;
  int64_t span_ns = 0;      // From the first one's start to the last one's end.
  uint64_t operations = 0;  // In a usual one, of those that a StepCounter counts.
  bool by_period = false;   // They are mere repetitions, which may yet turn out to be the microbatches of one step.

  bool trusted() const;
};

struct StepWindow {
  RecordingLength asked;
  bool counting = false;         // It does not hold enough steps yet.
  bool postponed = false;        // Steps to be skipped are passed by the ledger, unrecorded,
  bool waiting = false;          // and that is still going on.
  uint64_t unrecorded = 0;       // How many, as inferred.
  int64_t stepped_ns = 0;        // Host time at which `unrecorded` last rose.
  uint64_t counted = 0;          // Recorded steps, at the latest count.
  uint64_t step_operations = 0;  // StepCount::operations, once that can be trusted.
  int64_t count_at_ns = 0;       // Host time of the next count.
  std::string problem;           // Why the latest count failed.

  // The ledger's pace, with the length of a step as the recorded kernels show it, since they tell better.
  Pace Corrected(Pace pace) const;
  // What readers must still pass over. The recording begins inside a step, which they will not find whole.
  uint32_t StepsLeftToSkip() const;
  // Whether a process that has passed this many steps is far enough from the first wanted one to go unrecorded.
  bool CanPostpone(const Pace& pace, uint64_t passed) const;
  // Whether recording must now begin, to be in time. That is so too if the ledger has stopped telling.
  bool MustBegin(const Pace& pace, int64_t now_ns) const;
  bool IsEnough(const StepCount& count, const Pace& pace, size_t processes) const;

  // For the manifest.
  std::string SkipNote() const;
  std::string LimitNote(int64_t length_ns) const;
};

}  // namespace ndtrace
