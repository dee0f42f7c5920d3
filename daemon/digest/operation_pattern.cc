#include "daemon/digest/operation_pattern.h"

#include <algorithm>
#include <bit>
#include <set>

#include "absl/container/flat_hash_map.h"

namespace ndtrace {
namespace {

// For each operation, the longest stretch in which its sized token does not occur. That is at most a step for an
// operation of every step, and several steps for a size that only comes up by chance. The first quarter is left out, as
// it may be the job's start-up.
std::vector<uint32_t> LongestGaps(std::span<const OperationTokens> operations) {
  struct Seen {
    uint32_t last;
    uint32_t gap;
  };
  const uint32_t first = operations.size() / 4, end = operations.size();
  absl::flat_hash_map<uint32_t, Seen> by_token;
  for (uint32_t i = first; i < end; ++i) {
    Seen& seen = by_token.try_emplace(operations[i].sized, Seen{first, 1}).first->second;
    seen = {i, std::max(seen.gap, i - seen.last)};
  }
  std::vector<uint32_t> gaps;
  gaps.reserve(end);
  for (const OperationTokens& operation : operations) {
    const auto seen = by_token.find(operation.sized);
    gaps.push_back(seen == by_token.end() ? end : std::max(seen->second.gap, end - seen->second.last));
  }
  return gaps;
}

// The shortest pattern of which this one is a repetition.
RepeatingPattern Shortest(const RepeatingPattern& pattern) {
  const std::vector<uint32_t>& tokens = pattern.tokens();
  for (size_t size = 1; 2 * size <= tokens.size(); ++size) {
    if (tokens.size() % size == 0 && std::equal(tokens.begin() + size, tokens.end(), tokens.begin())) {
      return RepeatingPattern(std::span(tokens).first(size));
    }
  }
  return pattern;
}

// Interludes at irregular times can make a run of steps with one interlude repeat by chance, and be the longest
// stretch. Such a pattern occurs only a few times, and the step then shows within shorter windows.
RepeatingPattern FindStep(std::span<const uint32_t> tokens) {
  constexpr size_t kWindows = 8, kFewRepetitions = 4;
  RepeatingPattern whole = Shortest(RepeatingPattern::Find(tokens));
  const size_t count = whole.FindRepetitions(tokens).size();
  if (count > kFewRepetitions || 4 * count * whole.size() >= 3 * tokens.size()) return whole;
  RepeatingPattern best;
  for (size_t window = 1, size = tokens.size() / kWindows; window < kWindows; window += 2) {
    RepeatingPattern found = Shortest(RepeatingPattern::Find(tokens.subspan(window * size, size)));
    if (found.size() > best.size() && 2 * found.FindRepetitions(tokens).size() * found.size() >= tokens.size()) {
      best = std::move(found);
    }
  }
  return best.size() > 1 ? best : whole;
}

}  // namespace

OperationPattern OperationPattern::Find(std::span<const OperationTokens> operations) {
  OperationPattern best = FindAmong(operations, {}, 0, Irregular::kBreaksPattern);
  if (4 * best.unbroken_ >= 3 * operations.size()) return best;
  const std::vector<uint32_t> gaps = LongestGaps(operations);
  // The step's length is unknown, so each power of two that admits other operations is tried as the longest gap.
  std::set<uint32_t, std::greater<>> limits = {0};
  uint64_t powers = 0;
  for (const uint32_t gap : gaps) powers |= std::bit_ceil(uint64_t{gap});
  for (uint64_t limit = 1; 3 * limit <= operations.size(); limit *= 2) {
    if ((powers & limit) != 0) limits.insert(limit);
  }
  for (const uint32_t limit : limits) {
    for (const Irregular irregular : {Irregular::kLosesSize, Irregular::kIsPassedOver}) {
      OperationPattern found = FindAmong(operations, gaps, limit, irregular);
      if (found.IsBetterThan(best, operations.size())) best = std::move(found);
    }
    if (4 * best.unbroken_ >= 3 * operations.size()) break;
  }
  return best;
}

bool OperationPattern::IsBetterThan(const OperationPattern& other, size_t operations) const {
  if (period_ == 0 || covered_ < 3 * period_) return false;
  if (period_ > other.period_) return 10 * covered_ >= 9 * other.covered_;
  if (period_ == other.period_) return 10 * covered_ >= 11 * other.covered_;
  // A shorter pattern is a layer's, unless the other is a few steps whose sizes happen to repeat.
  return 8 * period_ >= other.period_ && 10 * covered_ >= 9 * operations && 10 * covered_ >= 12 * other.covered_;
}

OperationPattern OperationPattern::FindAmong(std::span<const OperationTokens> operations,
                                             std::span<const uint32_t> gaps, uint32_t longest_gap,
                                             Irregular irregular) {
  std::vector<uint32_t> tokens;
  tokens.reserve(operations.size());
  for (size_t i = 0; i < operations.size(); ++i) {
    if (irregular == Irregular::kBreaksPattern || gaps[i] <= longest_gap) {
      tokens.push_back(operations[i].sized);
    } else if (irregular == Irregular::kLosesSize) {
      tokens.push_back(operations[i].unsized);
    }
  }
  OperationPattern found;
  found.pattern_ = FindStep(tokens);
  found.irregular_ = irregular;
  if (found.pattern_.size() == 0 || (irregular == Irregular::kLosesSize && found.pattern_.size() == 1)) return {};
  if (irregular != Irregular::kBreaksPattern) {
    const std::set<uint32_t> distinct(found.pattern_.tokens().begin(), found.pattern_.tokens().end());
    found.distinct_.assign(distinct.begin(), distinct.end());
  }
  const std::vector<size_t> ends = found.FindEnds(operations);
  if (ends.size() < 2) return {};
  std::vector<size_t> distances;
  for (size_t i = 1; i < ends.size(); ++i) distances.push_back(ends[i] - ends[i - 1]);
  found.period_ = found.pattern_.size();
  for (size_t run = 1; const size_t distance : distances) {
    run = distance == found.period_ ? run + 1 : 1;
    found.unbroken_ = std::max(found.unbroken_, run * found.period_);
  }
  found.covered_ = ends.size() * found.period_;
  if (irregular != Irregular::kIsPassedOver) return found;
  std::ranges::nth_element(distances, distances.begin() + distances.size() / 2);
  found.covered_ = found.period_ = distances[distances.size() / 2];
  if (found.period_ == 1) return {};  // That is a layer's operation, between whose runs the others were passed over.
  // Repetitions at irregular distances have missed the steps between them.
  for (const size_t distance : distances) {
    if (std::max(distance, found.period_) - std::min(distance, found.period_) <= found.period_ / 4 + 1) {
      found.covered_ += distance;
    }
  }
  return found;
}

bool OperationPattern::IsRotationOf(const OperationPattern& other) const {
  return irregular_ == other.irregular_ && pattern_.IsRotationOf(other.pattern_);
}

size_t OperationPattern::bytes() const { return sizeof(uint32_t) * (2 * pattern_.size() + distinct_.capacity()); }

std::vector<size_t> OperationPattern::FindEnds(std::span<const OperationTokens> operations) const {
  std::vector<size_t> ends;
  for (size_t i = 0, matched = 0; i < operations.size(); ++i) {
    if (EndsRepetition(operations[i], matched)) ends.push_back(i);
  }
  return ends;
}

bool OperationPattern::EndsRepetition(OperationTokens operation, size_t& matched) const {
  if (irregular_ == Irregular::kBreaksPattern || std::ranges::binary_search(distinct_, operation.sized)) {
    return pattern_.EndsRepetition(operation.sized, matched);
  }
  return irregular_ == Irregular::kLosesSize && pattern_.EndsRepetition(operation.unsized, matched);
}

}  // namespace ndtrace
