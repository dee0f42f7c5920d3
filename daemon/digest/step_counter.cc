#include "daemon/digest/step_counter.h"

#include <algorithm>

#include "daemon/digest/digest.h"

namespace ndtrace {

void StepCounter::Add(const Operation& operation) {
  // A captured operation did not run, and the other two are known only while recording.
  if ((operation.flags & (pb::OPERATION_CAPTURED | pb::OPERATION_CALL_ONLY | pb::OPERATION_REPEATED)) != 0) return;
  // A loss that is reduced every tenth step would make ten steps seem one.
  if (!SpanOperation{.bytes = operation.bytes}.large()) return;
  history_.push_back(OperationTokens::Of(operation.communicator, operation.function, operation.peer, operation.bytes));
  if (pattern_.EndsRepetition(history_.back(), matched_)) {
    progress_.repeated += progress_.period;
    const int64_t time_ns = std::clamp<int64_t>(operation.time_ns, progress_.stepped_ns, kMaxTime);
    const int64_t took_ns = progress_.stepped_ns == 0 ? 0 : std::min(time_ns - progress_.stepped_ns, kMaxDuration);
    // A host that runs ahead of its GPU enqueues in bursts.
    progress_.step_ns += (took_ns - progress_.step_ns) / (progress_.step_ns == 0 ? 1 : 4);
    progress_.stepped_ns = time_ns;
  }
  if (history_.size() < search_at_) return;
  UpdatePattern();
  if (history_.size() >= max_history_) DropOldest();
  search_at_ = std::min(history_.size() + history_.size() / 3 + 1, max_history_);
}

void StepCounter::Mark() {
  mark_ = dropped_ + history_.size();
  progress_.repeated_at_mark = progress_.repeated;
}

void StepCounter::UpdatePattern() {
  OperationPattern found = OperationPattern::Find(history_);
  if (found.IsRotationOf(pattern_)) return;
  pattern_ = std::move(found);
  matched_ = 0;
  progress_ = {
      .period = pattern_.period(), .repeated = repeated_before_, .repeated_at_mark = progress_.repeated_at_mark};
  for (size_t i = 0; i < history_.size(); ++i) {
    if (pattern_.EndsRepetition(history_[i], matched_)) progress_.repeated += progress_.period;
    if (dropped_ + i + 1 == mark_) progress_.repeated_at_mark = progress_.repeated;
  }
}

void StepCounter::DropOldest() {
  const size_t count = history_.size() / 4 + 1;
  history_.erase(history_.begin(), history_.begin() + count);
  dropped_ += count;
  const uint64_t kept = pattern_.FindEnds(history_).size() * pattern_.period();
  repeated_before_ = progress_.repeated - std::min(progress_.repeated, kept);
}

}  // namespace ndtrace
