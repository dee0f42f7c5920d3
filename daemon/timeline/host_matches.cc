#include "daemon/timeline/host_matches.h"

#include <algorithm>

namespace ndtrace {
namespace {

// A view along a pipeline goes from host to host, and comes back for each tensor-parallel rank.
constexpr size_t kKeptHosts = 32;

std::shared_ptr<const MatchTable> MatchOnHost(const RecordedJob& job, std::span<const RankClock> clocks, size_t part) {
  auto table = std::make_unique<MatchTable>();
  SharedStepCounts unused;
  for (const Rank& rank : job.ranks) {
    if (rank.part != part) continue;
    const RankClock& clock = clocks[rank.index];
    // Damage leaves the rank's operations unmatched, and shows when it is read itself.
    for (DigestWindow window(rank.digest, clock.to_job, DigestWindow::kOperations);
         !window.at_end() && window.Fill(1).ok();) {
      const Digest rows = window.Take(window.rows().spans.size());
      table->Add(
          job, rank, clock, rows, {0, rows.spans.size()}, [](size_t /*span*/) { return -1; }, unused);
    }
  }
  return MatchTable::Finish(std::move(table), job, clocks).value.match_table;
}

}  // namespace

void HostMatches::Complete(const RecordedJob& job, std::span<const RankClock> clocks, const Rank& rank,
                           const Digest& rows, std::vector<Match>& matches) {
  Table table;
  {
    const absl::MutexLock lock(&mutex_);
    auto found = std::ranges::find(tables_, rank.part, &std::pair<size_t, Table>::first);
    if (found == tables_.end()) {
      if (tables_.size() == kKeptHosts) tables_.pop_front();
      tables_.emplace_back(rank.part,
                           std::async(std::launch::deferred, MatchOnHost, std::cref(job), clocks, rank.part));
      found = tables_.end() - 1;
    }
    table = found->second;
  }
  const std::vector<Match> on_host = table.get()->Find(job, rank, rows);
  for (size_t i = 0; i < matches.size(); ++i) {
    if (matches[i].state == Match::kUnmatched) matches[i] = on_host[i];
  }
}

}  // namespace ndtrace
