#include "daemon/node/jobs/gpu_progress.h"

#include <vector>

namespace ndtrace {
namespace {

constexpr size_t kMaxUnfinishedStreams = 1024;

// Correlation ids wrap. A graph's kernels share one.
bool LaunchedBefore(const Activity& a, const Activity& b) {
  const auto ahead = static_cast<int32_t>(b.correlation - a.correlation);
  return ahead != 0 ? ahead > 0 : a.graph_node < b.graph_node;
}

}  // namespace

void GpuProgress::Add(const pb::Activities& activities, uint64_t operations, HostTime now) {
  if (activities.start().empty()) return;
  if (activities.unfinished().empty() && unfinished_.empty()) {
    finished_at_ = now;
    return;
  }
  std::vector<Activity> rows;
  if (!DecodeRows(activities, rows).ok()) return;
  for (const Activity& row : rows) {
    const std::pair key(row.device, row.stream);
    const auto known = unfinished_.find(key);
    if (!row.unfinished) {
      // A forced flush also gives up what finished long ago, and was held back in one buffer with the stuck work.
      if (activities.unfinished().empty() || !finished_at_) finished_at_ = now;
      if (known != unfinished_.end() && LaunchedBefore(known->second.first, row)) unfinished_.erase(known);
    } else if (known != unfinished_.end()) {
      if (LaunchedBefore(row, known->second.first)) known->second.first = row;
      known->second.operations = operations;
    } else if (unfinished_.size() < kMaxUnfinishedStreams) {
      unfinished_[key] = {row, operations};
    }
  }
}

std::optional<Activity> GpuProgress::Earliest(uint64_t operations, std::optional<uint32_t> device) const {
  std::optional<Activity> earliest;
  for (const auto& [key, stream] : unfinished_) {
    if (stream.operations != operations || key.first != device.value_or(key.first)) continue;
    if (!earliest || LaunchedBefore(stream.first, *earliest)) earliest = stream.first;
  }
  return earliest;
}

}  // namespace ndtrace
