#pragma once

#include <deque>
#include <future>
#include <memory>
#include <span>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "daemon/timeline/matching/match_table.h"

namespace ndtrace {

// The job's table lacks the operations that summaries have merged. This matches those again when one of their ranks is
// read in full, and keeps the tables of the last few hosts. Thread-safe.
class HostMatches {
 public:
  // `matches` go by the operations of `rows`, and are those of the job's table.
  void Complete(const RecordedJob& job, std::span<const RankClock> clocks, const Rank& rank, const Digest& rows,
                std::vector<Match>& matches);

 private:
  using Table = std::shared_future<std::shared_ptr<const MatchTable>>;

  absl::Mutex mutex_;
  std::deque<std::pair<size_t, Table>> tables_ ABSL_GUARDED_BY(mutex_);  // With their parts, the latest last.
};

}  // namespace ndtrace
