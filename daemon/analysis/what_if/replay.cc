#include "daemon/analysis/what_if/replay.h"

#include <numeric>

#include "absl/container/flat_hash_map.h"

namespace ndtrace {

Replay::Replay(std::vector<RankTasks> ranks, int steps) : ranks_(std::move(ranks)), steps_(steps) {
  int64_t last_start_ns = INT64_MIN;
  for (const RankTasks& rank : ranks_) {
    first_slot_.push_back(std::exchange(slots_, slots_ + rank.slots));
    tasks_ += rank.tasks.size();
    if (!rank.tasks.empty()) last_start_ns = std::max(last_start_ns, int64_t{rank.start});
  }
  for (const RankTasks& rank : ranks_)
    start_ns_.push_back(rank.tasks.empty() ? 0 : int64_t{rank.start} - last_start_ns);
  NumberOperations();
  Schedule();
}

void Replay::NumberOperations() {
  absl::flat_hash_map<uint64_t, uint32_t> numbers;
  for (RankTasks& rank : ranks_) {
    for (uint64_t& operation : rank.operations)
      operation = numbers.try_emplace(operation, numbers.size()).first->second;
  }
  operations_ = numbers.size();
}

// Each rank runs until it needs an operation that some rank has yet to begin. The last to be released runs next, so
// that a few ranks get far at a time and their tasks stay in the cache.
void Replay::Schedule() {
  constexpr int kNobody = -1;
  std::vector<uint32_t> not_started(operations_), next(ranks_.size());
  for (const RankTasks& rank : ranks_) {
    for (const uint64_t operation : rank.operations) ++not_started[operation];
  }
  // The ranks that wait for one operation form a list.
  std::vector<int> first_waiter(operations_, kNobody), next_waiter(ranks_.size(), kNobody);
  std::vector<uint64_t> awaited(ranks_.size());
  std::vector<uint32_t> runnable(ranks_.size());
  std::iota(runnable.rbegin(), runnable.rend(), 0);
  const auto release = [&](uint64_t operation) {
    not_started[operation] = 0;
    for (int rank = std::exchange(first_waiter[operation], kNobody); rank != kNobody; rank = next_waiter[rank]) {
      runnable.push_back(rank);
    }
  };
  const auto advance = [&](uint32_t index) {
    const RankTasks& rank = ranks_[index];
    for (; next[index] < rank.events.size(); ++next[index]) {
      const TaskEvent event = rank.events[next[index]];
      if (event.kind == TaskEvent::kLaunch) continue;
      const Task& task = rank.tasks[event.task];
      for (const uint64_t operation : std::span(rank.operations).subspan(task.first_operation, task.operations)) {
        if (not_started[operation] == 0) continue;
        if (event.kind == TaskEvent::kStart) {
          if (--not_started[operation] == 0) release(operation);
        } else if (task.needs_peers) {
          awaited[index] = operation;
          next_waiter[index] = std::exchange(first_waiter[operation], index);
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
    // Only wrong clocks make a cycle. One of its operations goes ahead without its late ranks.
    while (stuck < ranks_.size() && next[stuck] == ranks_[stuck].events.size()) ++stuck;
    if (stuck < ranks_.size()) release(awaited[stuck]);
  }
}

}  // namespace ndtrace
