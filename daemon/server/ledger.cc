#include "daemon/server/ledger.h"

#include <vector>

#include "base/status.h"

namespace ndtrace {

absl::Status RecentOperations::Add(const pb::Operations& operations) {
  std::vector<Operation> rows;
  NDT_RETURN_IF_ERROR(DecodeRows(operations, rows));
  total_ += rows.size();
  for (const Operation& row : rows) {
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
