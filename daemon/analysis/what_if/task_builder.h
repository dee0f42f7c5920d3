#pragma once

// Turns one rank's spans into the tasks of a replay.

#include <cstdint>
#include <span>
#include <vector>

#include "daemon/analysis/what_if/dependencies.h"
#include "daemon/timeline/timeline.h"

namespace ndtrace {

// Makes the tasks of `count` steps from `first`, or none if the rank lacks one. It takes consecutive pieces of
// the rank's timeline.
class TaskBuilder {
 public:
  TaskBuilder(const Timeline& timeline, int first, int count)
      : source_(timeline.capabilities), first_(first), count_(count) {}

  void Add(const RankTimeline& rank);
  RankTasks Finish(bool with_periods = false) &&;

 private:
  struct Interval {
    int64_t start_ns;
    int64_t end_ns;
  };

  bool has_true_times() const { return source_.every_kernel && source_.continuous_time; }

  void AddStep(const RankTimeline& rank, const RankStep& step);
  void AddTask(Task task, TaskRecord record);
  void AddCommunication(const RankTimeline& rank, uint32_t index);
  // `next_launch_ns` is that of the span after it, or 0.
  void AddCompute(const Span& span, Phase phase, int64_t next_launch_ns);

  const Capabilities source_;
  const int first_;
  const int count_;
  RankTasks result_;
  std::vector<TaskRecord> records_;
  std::vector<Interval> stalls_;  // By end: the times in which a transfer ran on to its end with no compute beside it.
  int64_t last_launch_ns_ = -kMaxTime;
  int64_t busy_until_ns_ = -kMaxTime;
  int64_t computing_until_ns_ = -kMaxTime;
};

}  // namespace ndtrace
