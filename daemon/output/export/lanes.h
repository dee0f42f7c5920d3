#pragma once

#include <cstdint>
#include <functional>
#include <queue>
#include <utility>
#include <vector>

namespace ndtrace {

// Spreads slices over lanes so that none overlaps another of its lane in part: viewers keep a stack for each lane, and
// silently drop or misdraw such slices.
class Lanes {
 public:
  // Whether a slice may lie wholly within another. Slices must then come by start, the longest first.
  explicit Lanes(bool nest) : nest_(nest) {}

  // The slice's lane. Lanes are numbered in the order of their first use.
  size_t Place(int64_t start_ns, int64_t end_ns);

 private:
  using Spare = std::pair<int64_t, size_t>;  // A lane's end and number.

  bool nest_;
  // For each of the first few lanes, the ends of its open slices, outermost first.
  std::vector<std::vector<int64_t>> open_;
  // The other lanes hold no nested slices, so that finding one stays quick however many there are.
  std::priority_queue<Spare, std::vector<Spare>, std::greater<>> spare_;
};

}  // namespace ndtrace
