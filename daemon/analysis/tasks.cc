// Turns one rank's spans into the tasks of a replay.

#include <algorithm>
#include <bit>
#include <tuple>

#include "daemon/analysis/profile.h"
#include "daemon/analysis/replay.h"

namespace ndtrace {
namespace {

struct Interval {
  int64_t start_ns;
  int64_t end_ns;
};

class TaskMaker {
 public:
  TaskMaker(const Timeline& timeline, const RankTimeline& rank) : timeline_(timeline), rank_(rank) {}

  void AddStep(const RankStep& step, uint16_t number) {
    if (number == 0) made_.start_ns = IsSampled(timeline_) ? 0 : step.start_ns;
    if (IsSampled(timeline_)) {
      // All workers begin a sampled step together. The ids of real meetings are odd.
      Add({.meetings = 1, .step = number, .phase = Phase::kBarrier, .needs_peers = true}, {0, -1});
      made_.meetings.push_back(2 * uint64_t{number});
    }
    std::vector<Interval> stalls;
    for (uint32_t index = step.first_span; index < step.end_span; ++index) {
      const Span& span = rank_.digest.spans[index];
      if (span.exposed_tail_ns > 0) stalls.push_back({span.end_ns() - span.exposed_tail_ns, span.end_ns()});
    }
    std::ranges::sort(stalls, {}, &Interval::end_ns);
    auto pass = std::ranges::lower_bound(rank_.passes, step.first_span, {}, &Pass::first_span);
    for (uint32_t index = step.first_span; index < step.end_span; ++index) {
      while (pass != rank_.passes.end() && pass->end_span <= index) ++pass;
      const bool in_pass = pass != rank_.passes.end() && pass->first_span <= index;
      if (rank_.digest.spans[index].communicates()) {
        AddCommunication(index, number);
      } else {
        // Compute outside any pass counts as one pass a step.
        const uint32_t kind = in_pass ? 2 * (pass - rank_.passes.begin()) : 2 * number + 1;
        AddCompute(index, {.kind = kind, .step = number, .phase = in_pass ? pass->phase : Phase::kCompute}, stalls);
      }
    }
  }

  RankTasks Finish() && {
    IsSampled(timeline_) ? Chain() : OrderByTime();
    return std::move(made_);
  }

 private:
  void Add(Task task, Interval interval) {
    task.first_meeting = made_.meetings.size();
    made_.tasks.push_back(task);
    intervals_.push_back(interval);
  }

  void AddCommunication(uint32_t index, uint16_t step) {
    const Span& span = rank_.digest.spans[index];
    const SpanLabel& label = rank_.labels[index];
    const int64_t wait_ns = IsSampled(timeline_) ? 0 : label.wait_ns;
    Task task{.work_ns = static_cast<float>(span.duration_ns - wait_ns),
              .host_ns = static_cast<float>(span.idle_host_ns),
              .step = step,
              .phase = label.phase};
    Add(task, {span.start_ns, span.end_ns()});
    Task& added = made_.tasks.back();
    uint64_t bytes = 0;
    for (const SpanOperation& operation : rank_.OperationsOf(index)) bytes += operation.bytes;
    added.kind = std::bit_width(bytes);
    for (const Match& match : rank_.MatchesOf(index)) {
      added.group = match.group;
      if (match.state == Match::kUnmatched || added.meetings == UINT16_MAX) continue;
      made_.meetings.push_back(match.id);
      ++added.meetings;
      added.needs_peers |= match.needs_last || IsSampled(timeline_);
    }
  }

  // Compute that stopped in mid-span until a collective had ended depends on it from there on.
  void AddCompute(uint32_t index, Task task, std::span<const Interval> stalls) {
    const Span& span = rank_.digest.spans[index];
    int64_t from_ns = span.start_ns;
    task.host_ns = span.idle_host_ns;
    auto stall = std::ranges::upper_bound(stalls, from_ns, {}, &Interval::end_ns);
    for (; !IsSampled(timeline_) && stall != stalls.end() && stall->end_ns < span.end_ns(); ++stall) {
      if (stall->start_ns > from_ns) {
        task.work_ns = stall->start_ns - from_ns;
        Add(task, {from_ns, stall->start_ns});
        task.host_ns = 0;
      }
      from_ns = stall->end_ns;
    }
    task.work_ns = span.end_ns() - from_ns;
    Add(task, {from_ns, span.end_ns()});
  }

  void OrderByTime() {
    const auto time_of = [&](uint32_t event) {
      const Interval& interval = intervals_[event / 2];
      return event % 2 == 0 ? interval.start_ns : interval.end_ns;
    };
    for (uint32_t event = 0; event < 2 * intervals_.size(); ++event) made_.events.push_back(event);
    std::stable_sort(made_.events.begin(), made_.events.end(),
                     [&](uint32_t a, uint32_t b) { return time_of(a) < time_of(b); });
    int64_t done_ns = made_.start_ns;
    for (const uint32_t event : made_.events) {
      if (event % 2 == 0) {
        made_.tasks[event / 2].gap_ns = time_of(event) - done_ns;
      } else {
        done_ns = std::max(done_ns, time_of(event));
      }
    }
  }

  // Sampled spans follow each other in their recorded order, but for the halves of a fused send and receive.
  void Chain() {
    for (uint32_t first = 0, end = 0; first < intervals_.size(); first = end) {
      const auto fused = [&](uint32_t other) {
        return IsPipelinePhase(made_.tasks[first].phase) && IsPipelinePhase(made_.tasks[other].phase) &&
               intervals_[other].start_ns == intervals_[first].start_ns &&
               intervals_[other].end_ns == intervals_[first].end_ns;
      };
      for (++end; end < intervals_.size() && fused(end);) ++end;
      for (const uint32_t ends : {0, 1}) {
        for (uint32_t task = first; task < end; ++task) made_.events.push_back(2 * task + ends);
      }
    }
  }

  const Timeline& timeline_;
  const RankTimeline& rank_;
  RankTasks made_;
  std::vector<Interval> intervals_;
};

}  // namespace

RankTasks MakeTasks(const Timeline& timeline, const RankTimeline& rank, int first, int count) {
  const auto from = std::ranges::find(rank.steps, first, &RankStep::step);
  if (rank.steps.end() - from < count) return {};
  TaskMaker maker(timeline, rank);
  for (int step = 0; step < count; ++step) maker.AddStep(from[step], step);
  RankTasks tasks = std::move(maker).Finish();
  tasks.tasks.shrink_to_fit();
  return tasks;
}

}  // namespace ndtrace
