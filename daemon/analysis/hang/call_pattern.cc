#include "daemon/analysis/hang/call_pattern.h"

#include <algorithm>

#include "daemon/digest/period.h"
#include "proto/records.h"

namespace ndtrace {

Routine::Routine(const pb::LedgerSnapshot& ledger) {
  // Sizes tell the operations of one channel apart, unless they vary from step to step. Those of sends often do.
  for (const bool with_sizes : {true, false}) {
    tokens_.clear();
    for (const uint32_t entry : ledger.history()) {
      const uint32_t channel = ledger.kinds(entry / 2).channel();
      const bool sized = with_sizes && !IsPointToPoint(ledger.channels(channel).function());
      tokens_.push_back(sized ? ledger.channels_size() + entry / 2 : channel);
    }
    const RepeatingPattern step = RepeatingPattern::Find(tokens_);
    if (step.size() == 0) continue;
    step_ = step.tokens();
    period_ = step.size();
    FindDeparture(ledger);
    return;
  }
}

void Routine::FindDeparture(const pb::LedgerSnapshot& ledger) {
  size_t regular = 0, departures = 0;
  for (size_t i = period_; i < tokens_.size(); ++i) {
    const bool repeats = tokens_[i] == tokens_[i - period_];
    if (!repeats && regular >= period_) departure_ = i, ++departures;
    regular = repeats ? regular + 1 : 0;
  }
  if (departure_ == 0) return;
  swapped_ = departures == 1 && IsExchange();
  const auto communicator_at = [&](size_t position) {
    return ledger.channels(ledger.kinds(ledger.history(position) / 2).channel()).communicator();
  };
  for (size_t count = 1; count < period_ && communicator_at(due() + count - 1) == communicator_at(due()); ++count) {
    size_t i = departure_;
    while (i < tokens_.size() && tokens_[i] == tokens_[due() + (i - departure_ + count) % period_]) ++i;
    if (i == tokens_.size()) {
      skipped_ = count;
      return;
    }
  }
}

bool Routine::IsExchange() const {
  std::vector<size_t> changed;
  for (size_t i = departure_; i < std::min(tokens_.size(), departure_ + period_); ++i) {
    if (tokens_[i] != tokens_[i - period_]) changed.push_back(i);
  }
  return changed.size() == 2 && tokens_[changed[0]] == tokens_[changed[1] - period_] &&
         tokens_[changed[1]] == tokens_[due()];
}

bool Routine::IsUsual(size_t position) const { return std::ranges::count(step_, tokens_[position]) > 0; }

}  // namespace ndtrace
