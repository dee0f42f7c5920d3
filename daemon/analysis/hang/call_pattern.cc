#include "daemon/analysis/hang/call_pattern.h"

#include <algorithm>

#include "daemon/digest/period.h"
#include "proto/records.h"

namespace ndtrace {

CallPattern::CallPattern(const pb::LedgerSnapshot& ledger) {
  // Sizes tell the operations of one channel apart, unless they vary from step to step. Those of sends often do.
  for (const bool with_sizes : {true, false}) {
    tokens_.clear();
    for (const uint32_t call : ledger.history()) {
      const uint32_t channel = ledger.kinds(call / 2).channel();
      const bool sized = with_sizes && !IsPointToPoint(ledger.channels(channel).function());
      tokens_.push_back(sized ? ledger.channels_size() + call / 2 : channel);
    }
    const RepeatingPattern step = RepeatingPattern::Find(tokens_);
    if (step.size() == 0) continue;
    step_ = step.tokens();
    period_ = step.size();
    FindDeviation(ledger);
    return;
  }
}

void CallPattern::FindDeviation(const pb::LedgerSnapshot& ledger) {
  size_t regular = 0, deviations = 0;
  for (size_t i = period_; i < tokens_.size(); ++i) {
    const bool repeats = tokens_[i] == tokens_[i - period_];
    if (!repeats && regular >= period_) deviation_ = i, ++deviations;
    regular = repeats ? regular + 1 : 0;
  }
  if (deviation_ == 0) return;
  swapped_ = deviations == 1 && IsSwap();
  const auto communicator_at = [&](size_t position) {
    return ledger.channels(ledger.kinds(ledger.history(position) / 2).channel()).communicator();
  };
  for (size_t count = 1; count < period_ && communicator_at(expected() + count - 1) == communicator_at(expected());
       ++count) {
    size_t i = deviation_;
    while (i < tokens_.size() && tokens_[i] == tokens_[expected() + (i - deviation_ + count) % period_]) ++i;
    if (i == tokens_.size()) {
      skipped_ = count;
      return;
    }
  }
}

bool CallPattern::IsSwap() const {
  std::vector<size_t> changed;
  for (size_t i = deviation_; i < std::min(tokens_.size(), deviation_ + period_); ++i) {
    if (tokens_[i] != tokens_[i - period_]) changed.push_back(i);
  }
  return changed.size() == 2 && tokens_[changed[0]] == tokens_[changed[1] - period_] &&
         tokens_[changed[1]] == tokens_[expected()];
}

bool CallPattern::OccursInEveryStep(size_t position) const { return std::ranges::count(step_, tokens_[position]) > 0; }

}  // namespace ndtrace
