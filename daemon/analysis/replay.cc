#include "daemon/analysis/replay.h"

#include <numeric>

#include "absl/container/flat_hash_map.h"
#include "base/statistics.h"

namespace ndtrace {

Replay::Replay(std::vector<RankTasks> ranks, int steps) : ranks_(std::move(ranks)), steps_(steps) {
  int64_t last_start_ns = -kMaxTime;
  for (const RankTasks& rank : ranks_) {
    first_slot_.push_back(std::exchange(tasks_, tasks_ + rank.tasks.size()));
    if (!rank.tasks.empty()) last_start_ns = std::max(last_start_ns, rank.start_ns);
  }
  for (const RankTasks& rank : ranks_) start_ns_.push_back(rank.tasks.empty() ? 0 : rank.start_ns - last_start_ns);
  NumberMeetings();
  Schedule();
}

void Replay::NumberMeetings() {
  absl::flat_hash_map<uint64_t, uint32_t> numbers;
  for (RankTasks& rank : ranks_) {
    for (uint64_t& meeting : rank.meetings) meeting = numbers.try_emplace(meeting, numbers.size()).first->second;
  }
  meetings_ = numbers.size();
}

// Each rank runs until it needs a meeting that some rank has yet to begin. The last to be released runs next, so that
// a few ranks get far at a time and their tasks stay in the cache.
void Replay::Schedule() {
  constexpr int kNobody = -1;
  std::vector<uint32_t> absent(meetings_), next(ranks_.size());
  for (const RankTasks& rank : ranks_) {
    for (const uint64_t meeting : rank.meetings) ++absent[meeting];
  }
  // The ranks that wait for one meeting form a list.
  std::vector<int> first_waiter(meetings_, kNobody), next_waiter(ranks_.size(), kNobody);
  std::vector<uint64_t> awaited(ranks_.size());
  std::vector<uint32_t> runnable(ranks_.size());
  std::iota(runnable.rbegin(), runnable.rend(), 0);
  const auto release = [&](uint64_t meeting) {
    absent[meeting] = 0;
    for (int rank = std::exchange(first_waiter[meeting], kNobody); rank != kNobody; rank = next_waiter[rank]) {
      runnable.push_back(rank);
    }
  };
  const auto advance = [&](uint32_t index) {
    const RankTasks& rank = ranks_[index];
    for (; next[index] < rank.events.size(); ++next[index]) {
      const uint32_t event = rank.events[next[index]];
      const Task& task = rank.tasks[event / 2];
      for (const uint64_t meeting : std::span(rank.meetings).subspan(task.first_meeting, task.meetings)) {
        if (absent[meeting] == 0) continue;
        if (event % 2 == 0) {
          if (--absent[meeting] == 0) release(meeting);
        } else if (task.needs_peers) {
          awaited[index] = meeting;
          next_waiter[index] = std::exchange(first_waiter[meeting], index);
          return;
        }
      }
    }
  };
  for (uint32_t stuck = 0; stuck < ranks_.size();) {
    while (!runnable.empty()) {
      const uint32_t rank = runnable.back(), before = next[rank];
      runnable.pop_back();
      advance(rank);
      if (next[rank] > before) turns_.push_back({rank, next[rank] - before});
    }
    // Only wrong clocks make a cycle. One of its meetings goes ahead without its late ranks.
    while (stuck < ranks_.size() && next[stuck] == ranks_[stuck].events.size()) ++stuck;
    if (stuck < ranks_.size()) release(awaited[stuck]);
  }
}

std::vector<double> Replay::CriticalShares() const {
  // A chain is a list of visits to ranks, from its end backwards. Only a wait for another rank adds to it.
  struct Visit {
    uint32_t rank;
    uint32_t before;
    double from_ns;
  };
  struct Point {
    double time_ns = -1e30;
    uint32_t visit = 0;
  };
  std::vector<Visit> visits;
  std::vector<Point> done, began(tasks_), ready(meetings_);
  for (uint32_t rank = 0; rank < ranks_.size(); ++rank) {
    visits.push_back({rank, rank, start_ns_[rank]});
    done.push_back({start_ns_[rank], rank});
  }
  const auto later = [](const Point& a, const Point& b) { return b.time_ns > a.time_ns ? b : a; };
  ForEachEvent([&](uint32_t rank, const Task& task, size_t slot, bool ends, std::span<const uint64_t> meetings) {
    if (!ends) {
      began[slot] = {done[rank].time_ns + task.gap_ns, done[rank].visit};
      for (const uint64_t meeting : meetings) ready[meeting] = later(ready[meeting], began[slot]);
      return;
    }
    Point from = began[slot];
    for (const uint64_t meeting : meetings) from = task.needs_peers ? later(from, ready[meeting]) : from;
    if (visits[from.visit].rank != rank) {
      visits.push_back({rank, from.visit, from.time_ns});
      from.visit = visits.size() - 1;
    }
    done[rank] = later(done[rank], {from.time_ns + task.work_ns, from.visit});
  });

  std::vector<double> shares(ranks_.size());
  Point point = std::reduce(done.begin(), done.end(), Point(), later);
  for (bool more = !done.empty(); more;) {
    const Visit& visit = visits[point.visit];
    shares[visit.rank] += point.time_ns - visit.from_ns;
    more = visit.before != point.visit;
    point = {visit.from_ns, visit.before};
  }
  const double total_ns = std::reduce(shares.begin(), shares.end());
  for (double& share : shares) share = Share(share, total_ns);
  return shares;
}

}  // namespace ndtrace
