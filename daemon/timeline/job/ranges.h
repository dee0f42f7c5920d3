#pragma once

// Which NVTX ranges each span was launched under.

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <vector>

#include "daemon/digest/digest.h"

namespace ndtrace {

// Calls visit(span, range) with indices, outer ranges first. A range covers what its own thread launches and, since
// they work on that thread's behalf, what autograd threads launch.
void ForEachCoveringRange(const Digest& digest, auto visit) {
  // Ranges that a job never closes would otherwise make this quadratic.
  constexpr size_t kMaxOpen = 256;
  if (digest.ranges.empty()) return;
  std::vector<uint32_t> order(digest.spans.size());
  std::iota(order.begin(), order.end(), 0);
  const auto earlier = [&](uint32_t a, uint32_t b) { return digest.spans[a].launch_ns < digest.spans[b].launch_ns; };
  if (!std::is_sorted(order.begin(), order.end(), earlier)) std::stable_sort(order.begin(), order.end(), earlier);

  std::vector<uint32_t> open;
  uint32_t next = 0;
  for (const uint32_t index : order) {
    const Span& span = digest.spans[index];
    if (span.launch_ns == 0) continue;
    const auto is_over = [&](uint32_t range) {
      return digest.ranges[range].begin_ns + digest.ranges[range].duration_ns <= span.launch_ns;
    };
    std::erase_if(open, is_over);
    for (; next < digest.ranges.size() && digest.ranges[next].begin_ns <= span.launch_ns; ++next) {
      if (is_over(next)) continue;
      if (open.size() == kMaxOpen) open.erase(open.begin());
      open.push_back(next);
    }
    for (const uint32_t range : open) {
      const uint32_t thread = digest.ranges[range].thread;
      if (thread == 0 || thread == span.thread || span.has(Span::kAutograd)) visit(index, range);
    }
  }
}

}  // namespace ndtrace
