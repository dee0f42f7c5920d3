#include "daemon/output/export/lanes.h"

namespace ndtrace {
namespace {

constexpr size_t kSearchedLanes = 16;
// Perfetto v47 drops what is nested 255 deep.
constexpr size_t kDeepestNesting = 128;

}  // namespace

size_t Lanes::Place(int64_t start_ns, int64_t end_ns) {
  for (size_t lane = 0; lane < kSearchedLanes; ++lane) {
    if (lane == open_.size()) open_.emplace_back();
    std::vector<int64_t>& ends = open_[lane];
    while (!ends.empty() && ends.back() <= start_ns) ends.pop_back();
    if (ends.empty() || (nest_ && end_ns <= ends.back() && ends.size() < kDeepestNesting)) {
      ends.push_back(end_ns);
      return lane;
    }
  }
  size_t lane = kSearchedLanes + spare_.size();
  if (!spare_.empty() && spare_.top().first <= start_ns) {
    lane = spare_.top().second;
    spare_.pop();
  }
  spare_.emplace(end_ns, lane);
  return lane;
}

}  // namespace ndtrace
