#include "daemon/server/step_counter.h"

#include <algorithm>
#include <tuple>

#include "absl/hash/hash.h"
#include "daemon/digest/digest.h"
#include "daemon/digest/period.h"

namespace ndtrace {
namespace {

bool IsRotation(const std::vector<uint32_t>& pattern, std::span<const uint32_t> other) {
  if (pattern.size() != other.size()) return false;
  std::vector<uint32_t> twice = pattern;
  twice.insert(twice.end(), pattern.begin(), pattern.end());
  return pattern.empty() || !FindCopies(twice, other).empty();
}

}  // namespace

void StepCounter::Add(const Operation& operation) {
  if ((operation.flags & pb::OPERATION_CAPTURED) != 0) return;   // It did not run,
  if ((operation.flags & pb::OPERATION_CALL_ONLY) != 0) return;  // and these are known only while recording.
  // A loss that is reduced every tenth step would make ten steps seem one.
  if (!SpanOperation{.bytes = operation.bytes}.large()) return;
  const auto key = std::tuple(operation.communicator, operation.function, operation.peer, operation.bytes);
  history_.push_back(absl::Hash<std::remove_const_t<decltype(key)>>()(key));
  if (Match(history_.back())) {
    pace_.repeated += pace_.period;
    const int64_t time_ns = std::clamp<int64_t>(operation.time_ns, pace_.stepped_ns, kMaxTime);
    const int64_t took_ns = pace_.stepped_ns == 0 ? 0 : std::min(time_ns - pace_.stepped_ns, kMaxDuration);
    // A host that runs ahead of its GPU enqueues in bursts.
    pace_.step_ns += (took_ns - pace_.step_ns) / (pace_.step_ns == 0 ? 1 : 4);
    pace_.stepped_ns = time_ns;
  }
  if (history_.size() < search_at_) return;
  Search();
  if (history_.size() >= max_history_) DropOldest();
  search_at_ = std::min(history_.size() + history_.size() / 3 + 1, max_history_);
}

void StepCounter::Mark() {
  mark_ = dropped_ + history_.size();
  pace_.repeated_at_mark = pace_.repeated;
}

bool StepCounter::Match(uint32_t token) {
  if (pattern_.empty()) return false;
  while (matched_ > 0 && pattern_[matched_] != token) matched_ = borders_[matched_];
  if (pattern_[matched_] == token) ++matched_;
  if (matched_ < pattern_.size()) return false;
  matched_ = 0;
  return true;
}

void StepCounter::Search() {
  const std::span<const uint32_t> found = FindRepeatingPattern(history_);
  if (!IsRotation(pattern_, found)) Adopt({found.begin(), found.end()});
}

void StepCounter::Adopt(std::vector<uint32_t> pattern) {
  pattern_ = std::move(pattern);
  borders_.assign(pattern_.size() + 1, 0);
  for (size_t i = 1, border = 0; i < pattern_.size(); ++i) {
    while (border > 0 && pattern_[i] != pattern_[border]) border = borders_[border];
    if (pattern_[i] == pattern_[border]) ++border;
    borders_[i + 1] = border;
  }
  matched_ = 0;
  pace_ = {.period = pattern_.size(), .repeated = repeated_before_, .repeated_at_mark = pace_.repeated_at_mark};
  for (size_t i = 0; i < history_.size(); ++i) {
    if (Match(history_[i])) pace_.repeated += pace_.period;
    if (dropped_ + i + 1 == mark_) pace_.repeated_at_mark = pace_.repeated;
  }
}

void StepCounter::DropOldest() {
  const size_t count = history_.size() / 4 + 1;
  history_.erase(history_.begin(), history_.begin() + count);
  dropped_ += count;
  const uint64_t kept = FindCopies(history_, pattern_).size() * pattern_.size();
  repeated_before_ = pace_.repeated - std::min(pace_.repeated, kept);
}

}  // namespace ndtrace
