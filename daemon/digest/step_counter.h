#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "daemon/digest/operation_pattern.h"
#include "proto/records.h"

namespace ndtrace {

// How far a process has come, inferred from the repetition of its large NCCL operations. Progress is kept in
// operations, which stay comparable when the period turns out to be longer than it seemed.
struct StepProgress {
  uint64_t period = 0;            // Operations in a step; 0 while none repeat.
  uint64_t repeated = 0;          // Operations in whole steps, since the process began.
  uint64_t repeated_at_mark = 0;  // The same at the latest StepCounter::Mark.
  int64_t step_ns = 0;            // A moving average of the steps' times on the host; 0 if unknown.
  int64_t stepped_ns = 0;         // When the latest step ended, on the process's clock.

  uint64_t steps() const { return period == 0 ? 0 : repeated / period; }
};

// Counts steps in a process's ledger as it arrives, in bounded memory and amortised constant time. Not thread-safe.
//
// Layers and microbatches repeat too, and pass for steps until two true steps have been seen; the history is then
// counted again. So the count may be too high at first, and stays so if a step is longer than a quarter of the history
// or consists of equal parts. It is too low once the history holds two rounds of a longer cycle, such as evaluation.
class StepCounter {
 public:
  static constexpr size_t kDefaultHistory = size_t{1} << 17;

  explicit StepCounter(size_t max_history = kDefaultHistory) : max_history_(max_history) {}

  void Add(const Operation& operation);
  void Mark();

  const StepProgress& progress() const { return progress_; }
  size_t bytes() const { return sizeof(OperationTokens) * history_.capacity() + pattern_.bytes(); }

 private:
  // Looks for the pattern again, and counts the history anew if it has changed.
  void UpdatePattern();
  void DropOldest();

  const size_t max_history_;
  std::vector<OperationTokens> history_;  // The latest operations.
  uint64_t dropped_ = 0;                  // Operations before the history.
  uint64_t repeated_before_ = 0;          // Those of them that were in whole steps.
  uint64_t mark_ = 0;                     // Operations before the mark.
  size_t search_at_ = 2;

  OperationPattern pattern_;
  size_t matched_ = 0;

  StepProgress progress_;
};

}  // namespace ndtrace
