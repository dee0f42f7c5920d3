#include "daemon/digest/period.h"

#include <algorithm>

#include "base/hash.h"
#include "proto/records.h"

namespace ndtrace {
namespace {

// Entry i is the length of the common prefix of `text` and `text` from i on (the Z algorithm).
std::vector<uint32_t> CommonPrefixes(std::span<const uint32_t> text) {
  std::vector<uint32_t> lengths(text.size() + 1);
  for (size_t i = 1, left = 0, right = 0; i < text.size(); ++i) {
    size_t length = i < right ? std::min<size_t>(right - i, lengths[i - left]) : 0;
    while (i + length < text.size() && text[length] == text[i + length]) ++length;
    lengths[i] = length;
    if (i + length > right) left = i, right = i + length;
  }
  return lengths;
}

}  // namespace

uint32_t OperationToken(uint32_t communicator, int function, int32_t peer, uint64_t bytes) {
  // Sizes tell layers apart, but those of an all-to-all change from step to step.
  return MixBits(MixBits(MixBits(MixBits(1, communicator), function), peer), NeedsEveryRank(function) ? bytes : 0);
}

RepeatingPattern RepeatingPattern::Find(std::span<const uint32_t> tokens) {
  std::span<const uint32_t> best;
  size_t longest = 0;
  // A long stretch passes through one of these points. For each period, it reaches as far forwards and backwards from
  // the point as the tokens equal those one period later.
  for (const size_t point : {tokens.size() / 8, tokens.size() * 3 / 8, tokens.size() * 5 / 8}) {
    if (point == tokens.size()) break;
    const std::vector<uint32_t> forwards = CommonPrefixes(tokens.subspan(point));
    std::vector<uint32_t> mirrored(tokens.rend() - point, tokens.rend());
    mirrored.insert(mirrored.end(), tokens.rbegin(), tokens.rend());
    const std::vector<uint32_t> backwards = CommonPrefixes(mirrored);
    for (size_t period = 1; point + period <= tokens.size() && 2 * period <= tokens.size(); ++period) {
      const size_t before = std::min<size_t>(backwards[tokens.size() - period], point);
      const size_t stretch = before + forwards[period] + period;
      if (stretch >= 2 * period && (stretch > longest || (stretch == longest && period < best.size()))) {
        longest = stretch;
        best = tokens.subspan(point - before, period);
      }
    }
  }
  const RepeatingPattern pattern(best);
  return 2 * pattern.FindRepetitions(tokens).size() * pattern.size() < tokens.size() ? RepeatingPattern() : pattern;
}

RepeatingPattern::RepeatingPattern(std::span<const uint32_t> tokens)
    : tokens_(tokens.begin(), tokens.end()), borders_(tokens.size() + 1) {
  for (size_t i = 1, border = 0; i < tokens_.size(); ++i) {
    while (border > 0 && tokens_[i] != tokens_[border]) border = borders_[border];
    if (tokens_[i] == tokens_[border]) ++border;
    borders_[i + 1] = border;
  }
}

bool RepeatingPattern::IsRotationOf(const RepeatingPattern& other) const {
  if (size() != other.size()) return false;
  std::vector<uint32_t> twice = other.tokens_;
  twice.insert(twice.end(), other.tokens_.begin(), other.tokens_.end());
  return twice.empty() || !FindRepetitions(twice).empty();
}

std::vector<size_t> RepeatingPattern::FindRepetitions(std::span<const uint32_t> tokens) const {
  std::vector<size_t> starts;
  for (size_t i = 0, matched = 0; i < tokens.size(); ++i) {
    if (EndsRepetition(tokens[i], matched)) starts.push_back(i + 1 - size());
  }
  return starts;
}

bool RepeatingPattern::EndsRepetition(uint32_t token, size_t& matched) const {
  if (tokens_.empty()) return false;
  while (matched > 0 && tokens_[matched] != token) matched = borders_[matched];
  if (tokens_[matched] == token) ++matched;
  if (matched < size()) return false;
  matched = 0;
  return true;
}

}  // namespace ndtrace
