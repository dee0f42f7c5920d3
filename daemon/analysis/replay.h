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

#include "daemon/analysis/tasks.h"

namespace ndtrace {

class Replay {
 public:
  Replay(std::vector<RankTasks> ranks, int steps);

  const std::vector<RankTasks>& ranks() const { return ranks_; }
  size_t tasks() const { return tasks_; }

  // Gives each step's duration, from the last rank's end of the step before to the last rank's end of this one.
  // `times(rank index, task)` gives TaskTimes. Thread-safe.
  std::vector<double> Run(auto times) const;

  // Several runs for little more than the cost of one, which is mostly that of fetching the tasks. In run i a task
  // keeps its measured times if bit i of `measured(rank index, task)` is set, and otherwise takes `times`.
  static constexpr size_t kRunsAtOnce = 16;
  std::array<std::vector<double>, kRunsAtOnce> RunMixed(const auto& times, auto measured) const;

  // For each rank, the share of the longest chain of dependencies that runs on it, with the times as measured.
  std::vector<double> CriticalShares() const;

 private:
  struct Turn {
    uint32_t rank;
    uint32_t events;
  };

  void NumberMeetings();
  void Schedule();
  // Calls visit(rank index, task, its slot, whether it ends, its meetings) in an order that honours all dependencies.
  void ForEachEvent(auto visit) const;

  std::vector<RankTasks> ranks_;
  int steps_;
  size_t tasks_ = 0;
  size_t meetings_ = 0;
  std::vector<size_t> first_slot_;
  std::vector<double> start_ns_;  // By rank; the last to start has 0.
  std::vector<Turn> turns_;
};

void Replay::ForEachEvent(auto visit) const {
  std::vector<uint32_t> next(ranks_.size());
  for (const Turn& turn : turns_) {
    const RankTasks& rank = ranks_[turn.rank];
    for (const uint32_t event : std::span(rank.events).subspan(next[turn.rank], turn.events)) {
      const Task& task = rank.tasks[event / 2];
      visit(turn.rank, task, first_slot_[turn.rank] + event / 2, event % 2 == 1,
            std::span(rank.meetings).subspan(task.first_meeting, task.meetings));
    }
    next[turn.rank] += turn.events;
  }
}

std::vector<double> Replay::Run(auto times) const {
  constexpr double kNever = -1e30;
  std::vector<double> done_ns = start_ns_, began_ns(tasks_), ready_ns(meetings_, kNever), ends_ns(steps_ + 1);
  ForEachEvent([&](uint32_t rank, const Task& task, size_t slot, bool ends, std::span<const uint64_t> meetings) {
    if (!ends) {
      began_ns[slot] = done_ns[rank] + times(rank, task).gap_ns;
      for (const uint64_t meeting : meetings) ready_ns[meeting] = std::max(ready_ns[meeting], began_ns[slot]);
      return;
    }
    double from_ns = began_ns[slot];
    for (const uint64_t meeting : meetings) from_ns = std::max(from_ns, task.needs_peers ? ready_ns[meeting] : kNever);
    const double end_ns = from_ns + times(rank, task).work_ns;
    done_ns[rank] = std::max(done_ns[rank], end_ns);
    ends_ns[task.step + 1] = std::max(ends_ns[task.step + 1], end_ns);
  });
  for (int step = 0; step < steps_; ++step) ends_ns[step] = ends_ns[step + 1] - ends_ns[step];
  ends_ns.pop_back();
  return ends_ns;
}

std::array<std::vector<double>, Replay::kRunsAtOnce> Replay::RunMixed(const auto& times, auto measured) const {
  using Each = std::array<double, kRunsAtOnce>;
  struct Begun {
    Each began_ns;
    Each work_ns;
  };
  const auto raise = [](Each& to, const Each& by) {
    for (size_t i = 0; i < kRunsAtOnce; ++i) to[i] = std::max(to[i], by[i]);
  };
  Each never;
  never.fill(-1e30);
  std::vector<Each> done_ns(ranks_.size()), ready_ns(meetings_, never), ends_ns(steps_ + 1);
  for (size_t rank = 0; rank < ranks_.size(); ++rank) done_ns[rank].fill(start_ns_[rank]);
  // Few tasks are under way at a time, so their places are used again.
  std::vector<Begun> begun;
  std::vector<uint32_t> place_of(tasks_), vacant;
  ForEachEvent([&](uint32_t rank, const Task& task, size_t slot, bool ends, std::span<const uint64_t> meetings) {
    if (!ends) {
      if (vacant.empty()) vacant.push_back(begun.size()), begun.emplace_back();
      Begun& own = begun[place_of[slot] = vacant.back()];
      vacant.pop_back();
      const TaskTimes choices[] = {times(rank, task), task.Scaled(1, 1)};
      const uint32_t bits = measured(rank, task);
      for (size_t i = 0; i < kRunsAtOnce; ++i) {
        own.began_ns[i] = done_ns[rank][i] + choices[bits >> i & 1].gap_ns;
        own.work_ns[i] = choices[bits >> i & 1].work_ns;
      }
      for (const uint64_t meeting : meetings) raise(ready_ns[meeting], own.began_ns);
      return;
    }
    const Begun& own = begun[vacant.emplace_back(place_of[slot])];
    Each end_ns = own.began_ns;
    for (const uint64_t meeting : meetings) raise(end_ns, task.needs_peers ? ready_ns[meeting] : never);
    for (size_t i = 0; i < kRunsAtOnce; ++i) end_ns[i] += own.work_ns[i];
    raise(done_ns[rank], end_ns);
    raise(ends_ns[task.step + 1], end_ns);
  });
  std::array<std::vector<double>, kRunsAtOnce> steps_ns;
  for (size_t i = 0; i < kRunsAtOnce; ++i) {
    for (int step = 0; step < steps_; ++step) steps_ns[i].push_back(ends_ns[step + 1][i] - ends_ns[step][i]);
  }
  return steps_ns;
}

}  // namespace ndtrace
