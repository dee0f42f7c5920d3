#pragma once

// Runs some steps again from their dependencies, with times of the caller's choice. tasks.h has the rules for one rank.
// A matched operation's transfer begins once all its ranks have started it. No shorter time can make anything end
// later.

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

 private:
  // The schedule is a list of these: a rank runs its next `events` events.
  struct Turn {
    uint32_t rank;
    uint32_t events;
  };

  void NumberOperations();
  void Schedule();

  std::vector<RankTasks> ranks_;
  int steps_;
  size_t tasks_ = 0;
  size_t operations_ = 0;
  size_t slots_ = 0;
  std::vector<size_t> first_slot_;  // By rank.
  std::vector<double> start_ns_;    // By rank; the last to start has 0.
  std::vector<Turn> turns_;
};

template <size_t kRuns>
std::array<std::vector<double>, kRuns> Replay::RunMixed(const auto& times, auto measured) const {
  using Each = std::array<double, kRuns>;  // One instant in each run.
  const auto all = [](double ns) {
    Each each;
    each.fill(ns);
    return each;
  };
  const auto raise = [](Each& to, const Each& by) {
    for (size_t i = 0; i < kRuns; ++i) to[i] = std::max(to[i], by[i]);
  };
  std::vector<Each> slots(slots_), hosts(ranks_.size()), all_started(operations_, all(kLongAgoNs)), ends(steps_);
  for (size_t rank = 0; rank < ranks_.size(); ++rank) {
    slots[first_slot_[rank] + Task::kOrigin] = all(start_ns_[rank]);
    hosts[rank] = all(start_ns_[rank] + ranks_[rank].host_start_ns);
  }
  std::vector<uint32_t> next(ranks_.size());
  for (const Turn& turn : turns_) {
    const RankTasks& rank = ranks_[turn.rank];
    Each* const slot = &slots[first_slot_[turn.rank]];
    Each& host = hosts[turn.rank];
    for (const TaskEvent event : std::span(rank.events).subspan(next[turn.rank], turn.events)) {
      const Task& task = rank.tasks[event.task];
      const auto operations = std::span(rank.operations).subspan(task.first_operation, task.operations);
      const TaskTimes chosen = times(turn.rank, task);
      const uint32_t bits = measured(turn.rank, task);
      const auto plus = [&](Each sum, float TaskTimes::*duration) {
        const double chosen_ns = chosen.*duration, measured_ns = task.times.*duration;
        if (bits == 0 || chosen_ns == measured_ns) {
          for (size_t i = 0; i < kRuns; ++i) sum[i] += chosen_ns;
        } else {
          for (size_t i = 0; i < kRuns; ++i) sum[i] += (bits >> i & 1) != 0 ? measured_ns : chosen_ns;
        }
        return sum;
      };
      Each& own = slot[task.slot];  // Its launch, then its start, then its end.
      if (event.kind == TaskEvent::kLaunch) {
        host = plus(host, &TaskTimes::host_ns);
        if (task.times.after_sync_ns >= 0) raise(host, plus(slot[task.sync], &TaskTimes::after_sync_ns));
        own = host;
        continue;
      }
      if (event.kind == TaskEvent::kEnd) {
        for (const uint64_t operation : task.needs_peers ? operations : operations.first(0)) {
          raise(own, all_started[operation]);
        }
        raise(ends[task.step], own = plus(own, &TaskTimes::work_ns));
        continue;
      }
      Each start = slot[task.after[0]];
      for (const uint16_t other : std::span(task.after).subspan(1)) {
        if (other != Task::kOrigin) raise(start, slot[other]);
      }
      start = plus(start, &TaskTimes::gap_ns);
      if (task.launched) raise(start, plus(own, &TaskTimes::latency_ns));
      if (task.communicates()) {
        own = start;
        for (const uint64_t operation : operations) raise(all_started[operation], start);
        continue;
      }
      Each end = plus(start, &TaskTimes::work_ns);
      if (task.times.starved_after_start_ns >= 0) {
        Each starved = plus(own, &TaskTimes::starved_after_launch_ns);
        const Each limit = plus(start, &TaskTimes::starved_after_start_ns);
        for (size_t i = 0; i < kRuns; ++i) starved[i] = std::min(starved[i], limit[i]);
        raise(end, plus(starved, &TaskTimes::tail_ns));
      }
      raise(ends[task.step], own = end);
    }
    next[turn.rank] += turn.events;
  }
  std::array<std::vector<double>, kRuns> steps_ns;
  for (size_t i = 0; i < kRuns; ++i) {
    double before_ns = 0;
    for (const Each& end : ends) before_ns += steps_ns[i].emplace_back(std::max(end[i] - before_ns, 0.0));
  }
  return steps_ns;
}

}  // namespace ndtrace
