#include "daemon/analysis/what_if/tasks.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "base/sorting.h"

namespace ndtrace {

void TaskBuilder::Add(const RankTimeline& rank) {
  for (const RankStep& step : rank.steps) {
    if (steps_ < count_ && step.step == first_ + steps_) AddStep(rank, step, steps_++);
  }
}

RankTasks TaskBuilder::Finish() && {
  if (steps_ < count_) return {};
  source_.every_kernel&& source_.continuous_time ? OrderByTime() : OrderAsRecorded();
  result_.tasks.shrink_to_fit();
  result_.operations.shrink_to_fit();
  return std::move(result_);
}

void TaskBuilder::AddStep(const RankTimeline& rank, const RankStep& step, uint16_t number) {
  if (number == 0 && source_.continuous_time) result_.start = JobTime{step.start_ns};
  if (!source_.continuous_time) {
    // All ranks begin a separate step together, as if after a barrier. The ids of real operations are odd.
    AddTask({.operations = 1, .step = number, .phase = Phase::kBarrier, .needs_peers = true}, {0, -1});
    result_.operations.push_back(2 * uint64_t{number});
  }
  std::vector<Interval> stalls;
  for (uint32_t index = step.first_span; index < step.end_span; ++index) {
    const Span& span = rank.digest.spans[index];
    if (span.exposed_tail_ns > 0) stalls.push_back({span.end_ns() - span.exposed_tail_ns, span.end_ns()});
  }
  std::ranges::sort(stalls, {}, &Interval::end_ns);
  auto pass = std::ranges::lower_bound(rank.passes, step.first_span, {}, &Pass::first_span);
  for (uint32_t index = step.first_span; index < step.end_span; ++index) {
    while (pass != rank.passes.end() && pass->end_span <= index) ++pass, ++passes_;
    const bool in_pass = pass != rank.passes.end() && pass->first_span <= index;
    if (rank.digest.spans[index].communicates()) {
      AddCommunication(rank, index, number);
    } else {
      // Compute outside any pass counts as one pass a step.
      const uint32_t variant = in_pass ? 2 * passes_ : 2 * number + 1;
      AddCompute(rank.digest.spans[index],
                 {.variant = variant, .step = number, .phase = in_pass ? pass->phase : Phase::kCompute}, stalls);
    }
  }
  ++passes_;
}

void TaskBuilder::AddTask(Task task, Interval interval) {
  task.first_operation = result_.operations.size();
  result_.tasks.push_back(task);
  intervals_.push_back(interval);
}

void TaskBuilder::AddCommunication(const RankTimeline& rank, uint32_t index, uint16_t step) {
  const Span& span = rank.digest.spans[index];
  const SpanLabel& label = rank.labels[index];
  const int64_t wait_ns = source_.waits ? label.wait_ns : 0;
  Task task{.work_ns = static_cast<float>(span.duration_ns - wait_ns),
            .host_ns = static_cast<float>(span.idle_host_ns),
            .step = step,
            .phase = label.phase};
  AddTask(task, {span.start_ns, span.end_ns()});
  Task& added = result_.tasks.back();
  uint64_t bytes = 0;
  for (const SpanOperation& operation : rank.OperationsOf(index)) bytes += operation.bytes;
  added.variant = std::bit_width(bytes);
  for (const Match& match : rank.MatchesOf(index)) {
    added.group = match.group;
    if (match.state == Match::kUnmatched || added.operations == UINT16_MAX) continue;
    result_.operations.push_back(match.id);
    ++added.operations;
    added.needs_peers |= match.needs_last || !source_.waits;
  }
}

// Compute that stopped in mid-span until a collective had ended depends on it from there on.
void TaskBuilder::AddCompute(const Span& span, Task task, std::span<const Interval> stalls) {
  int64_t from_ns = span.start_ns;
  task.host_ns = span.idle_host_ns;
  auto stall = std::ranges::upper_bound(stalls, from_ns, {}, &Interval::end_ns);
  for (; source_.every_kernel && stall != stalls.end() && stall->end_ns < span.end_ns(); ++stall) {
    if (stall->start_ns > from_ns) {
      task.work_ns = stall->start_ns - from_ns;
      AddTask(task, {from_ns, stall->start_ns});
      task.host_ns = 0;
    }
    from_ns = stall->end_ns;
  }
  task.work_ns = span.end_ns() - from_ns;
  AddTask(task, {from_ns, span.end_ns()});
}

void TaskBuilder::OrderByTime() {
  const auto time_of = [&](uint32_t event) {
    const Interval& interval = intervals_[event / 2];
    return event % 2 == 0 ? interval.start_ns : interval.end_ns;
  };
  result_.events.resize(2 * intervals_.size());
  std::iota(result_.events.begin(), result_.events.end(), 0);
  SortMostlySorted(result_.events, 0, [&](uint32_t a, uint32_t b) { return time_of(a) < time_of(b); });
  int64_t done_ns = result_.start;
  for (const uint32_t event : result_.events) {
    if (event % 2 == 0) {
      result_.tasks[event / 2].gap_ns = time_of(event) - done_ns;
    } else {
      done_ns = std::max(done_ns, time_of(event));
    }
  }
}

// Each task follows the one recorded before it, except that the halves of a fused send and receive run together.
void TaskBuilder::OrderAsRecorded() {
  for (uint32_t first = 0, end = 0; first < intervals_.size(); first = end) {
    const auto fused = [&](uint32_t other) {
      return IsPipelinePhase(result_.tasks[first].phase) && IsPipelinePhase(result_.tasks[other].phase) &&
             intervals_[other].start_ns == intervals_[first].start_ns &&
             intervals_[other].end_ns == intervals_[first].end_ns;
    };
    for (++end; end < intervals_.size() && fused(end);) ++end;
    for (const uint32_t ends : {0, 1}) {
      for (uint32_t task = first; task < end; ++task) result_.events.push_back(2 * task + ends);
    }
  }
}

}  // namespace ndtrace
