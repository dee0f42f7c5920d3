#include "daemon/digest/period.h"

#include <algorithm>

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

std::span<const uint32_t> FindRepeatingPattern(std::span<const uint32_t> tokens) {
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
  if (best.empty() || 2 * FindCopies(tokens, best).size() * best.size() < tokens.size()) return {};
  return best;
}

std::vector<size_t> FindCopies(std::span<const uint32_t> tokens, std::span<const uint32_t> pattern) {
  std::vector<uint32_t> joined(pattern.begin(), pattern.end());
  joined.insert(joined.end(), tokens.begin(), tokens.end());
  const std::vector<uint32_t> lengths = CommonPrefixes(joined);
  std::vector<size_t> starts;
  for (size_t i = 0; !pattern.empty() && i + pattern.size() <= tokens.size();) {
    const bool found = lengths[pattern.size() + i] >= pattern.size();
    if (found) starts.push_back(i);
    i += found ? pattern.size() : 1;
  }
  return starts;
}

}  // namespace ndtrace
