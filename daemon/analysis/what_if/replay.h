#pragma once

// Runs some steps again from their dependencies, with durations of the caller's choice.
//
// On a rank, a task begins after all that was seen to end before it began, plus the gap that was seen then. Tasks that
// overlapped stay independent. A matched operation's transfer begins once all the ranks that it needed have begun it.
// The order seen may be stricter than the job's real dependencies, so savings tend to be understated.

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "daemon/analysis/what_if/tasks.h"

namespace ndtrace {

class Replay {
 public:
  Replay(std::vector<RankTasks> ranks, int steps);

  const std::vector<RankTasks>& ranks() const { return ranks_; }
  size_t tasks() const { return tasks_; }

  // Returns each step's duration, from the last rank's end of the step before to the last rank's end of this one.
  // `times(rank index, task)` gives TaskTimes. Thread-safe.
  std::vector<double> Run(const auto& times) const {
    return RunMixed<1>(times, [](uint32_t, const Task&) { return 0; }).front();
  }

  // Makes several runs for little more than the cost of one, which is mostly that of fetching the tasks. In run i a
  // task keeps its measured times if bit i of `measured(rank index, task)` is set, and otherwise takes `times`.
  template <size_t kRuns>
  std::array<std::vector<double>, kRuns> RunMixed(const auto& times, auto measured) const;

  // For each rank, the share of the critical path that runs on it, with the times as measured.
  std::vector<double> CriticalShares() const;

 private:
  // The schedule is a list of these: a rank runs its next `events` events.
  struct Turn {
    uint32_t rank;
    uint32_t events;
  };

  void NumberOperations();
  void Schedule();
  // Calls visit(rank index, task, its slot, whether it ends, its operations) in an order that honours all dependencies.
  void ForEachEvent(auto visit) const;

  std::vector<RankTasks> ranks_;
  int steps_;
  size_t tasks_ = 0;
  size_t operations_ = 0;
  std::vector<size_t> first_slot_;  // A task's slot is its number among the tasks of all ranks.
  std::vector<double> start_ns_;    // By rank; the last to start has 0.
  std::vector<Turn> turns_;
};

void Replay::ForEachEvent(auto visit) const {
  std::vector<uint32_t> next(ranks_.size());
  for (const Turn& turn : turns_) {
    const RankTasks& rank = ranks_[turn.rank];
    for (const uint32_t event : std::span(rank.events).subspan(next[turn.rank], turn.events)) {
      const Task& task = rank.tasks[event / 2];
      visit(turn.rank, task, first_slot_[turn.rank] + event / 2, event % 2 == 1,
            std::span(rank.operations).subspan(task.first_operation, task.operations));
    }
    next[turn.rank] += turn.events;
  }
}

template <size_t kRuns>
std::array<std::vector<double>, kRuns> Replay::RunMixed(const auto& times, auto measured) const {
  using Each = std::array<double, kRuns>;
  struct Begun {
    Each began_ns;
    Each work_ns;
  };
  const auto raise = [](Each& to, const Each& by) {
    for (size_t i = 0; i < kRuns; ++i) to[i] = std::max(to[i], by[i]);
  };
  Each never;
  never.fill(-1e30);
  std::vector<Each> done_ns(ranks_.size()), ready_ns(operations_, never), ends_ns(steps_ + 1);
  for (size_t rank = 0; rank < ranks_.size(); ++rank) done_ns[rank].fill(start_ns_[rank]);
  // Few tasks are under way at a time, so their places are used again.
  std::vector<Begun> begun;
  std::vector<uint32_t> place_of(tasks_), vacant;
  ForEachEvent([&](uint32_t rank, const Task& task, size_t slot, bool ends, std::span<const uint64_t> operations) {
    if (!ends) {
      if (vacant.empty()) vacant.push_back(begun.size()), begun.emplace_back();
      Begun& own = begun[place_of[slot] = vacant.back()];
      vacant.pop_back();
      const TaskTimes choices[] = {times(rank, task), task.Scaled(1, 1)};
      const uint32_t bits = measured(rank, task);
      for (size_t i = 0; i < kRuns; ++i) {
        own.began_ns[i] = done_ns[rank][i] + choices[bits >> i & 1].gap_ns;
        own.work_ns[i] = choices[bits >> i & 1].work_ns;
      }
      for (const uint64_t operation : operations) raise(ready_ns[operation], own.began_ns);
      return;
    }
    const Begun& own = begun[vacant.emplace_back(place_of[slot])];
    Each end_ns = own.began_ns;
    for (const uint64_t operation : operations) raise(end_ns, task.needs_peers ? ready_ns[operation] : never);
    for (size_t i = 0; i < kRuns; ++i) end_ns[i] += own.work_ns[i];
    raise(done_ns[rank], end_ns);
    raise(ends_ns[task.step + 1], end_ns);
  });
  std::array<std::vector<double>, kRuns> steps_ns;
  for (size_t i = 0; i < kRuns; ++i) {
    for (int step = 0; step < steps_; ++step) steps_ns[i].push_back(ends_ns[step + 1][i] - ends_ns[step][i]);
  }
  return steps_ns;
}

}  // namespace ndtrace
