#include "daemon/server/ledger.h"

#include <vector>

#include "base/status.h"

namespace ndtrace {

absl::Status RecentOperations::Add(const pb::Operations& operations) {
  std::vector<Operation> rows;
  NDT_RETURN_IF_ERROR(DecodeRows(operations, rows));
  if (total_ == 0 && !rows.empty()) from_start_ = rows.front().sequence <= 1;
  total_ += rows.size();
  for (const Operation& row : rows) {
    total_bytes_ += row.bytes;
    if (ring_.size() == kRingSize) ring_.pop_front();
    ring_.push_back(row);
    steps_.Add(row);
    const Channel channel{row.communicator, row.function, IsPointToPoint(row.function) ? row.peer : -1};
    if (latest_.size() < kMaxChannels || latest_.contains(channel)) {
      latest_[channel] = row;
    } else {
      ++untracked_;
    }
  }
  return absl::OkStatus();
}

}  // namespace ndtrace
