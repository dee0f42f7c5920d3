#pragma once

// Turns one rank's spans into the tasks of a replay.

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "base/times.h"
#include "daemon/timeline/timeline.h"

namespace ndtrace {

struct TaskTimes {
  double gap_ns;
  double work_ns;
};

// A transfer, or a run of compute kernels with the short pauses between them.
struct Task {
  float gap_ns = 0;  // From the latest end of an earlier task on its rank to its own start.
  float work_ns = 0;
  float host_ns = 0;             // How much of those two the GPU waited for a launch.
  uint32_t first_operation = 0;  // In RankTasks::operations.
  int32_t group = -1;
  uint32_t variant = 0;  // For compute, the number of its pass on this rank. For a transfer, log2 of its size.
  uint16_t operations = 0;
  uint16_t step = 0;  // The first replayed step is 0.
  Phase phase = Phase::kCompute;
  bool needs_peers = false;

  bool communicates() const { return !IsComputePhase(phase); }

  // Its times with the GPU's work and the wait for launches each multiplied by a factor.
  [[gnu::always_inline]] TaskTimes Scaled(double gpu, double host) const {
    const double before_ns = std::clamp(gap_ns, 0.0F, host_ns);
    const double within_ns = communicates() ? 0 : std::min<double>(host_ns - before_ns, work_ns);
    return {gap_ns + (host - 1) * before_ns, gpu * (work_ns - within_ns) + host * within_ns};
  }
};

struct RankTasks {
  std::vector<Task> tasks;
  std::vector<uint32_t> events;      // In time order: 2i is the start of task i, and 2i + 1 its end.
  std::vector<uint64_t> operations;  // Match::id of each matched operation.
  JobTime start{};
};

// Makes the tasks of `count` steps from `first`, or none if the rank lacks one. It takes consecutive pieces of
// the rank's timeline.
class TaskBuilder {
 public:
  TaskBuilder(const Timeline& timeline, int first, int count)
      : source_(timeline.capabilities), first_(first), count_(count) {}

  void Add(const RankTimeline& rank);
  RankTasks Finish() &&;

 private:
  struct Interval {
    int64_t start_ns;
    int64_t end_ns;
  };

  void AddStep(const RankTimeline& rank, const RankStep& step, uint16_t number);
  void AddTask(Task task, Interval interval);
  void AddCommunication(const RankTimeline& rank, uint32_t index, uint16_t step);
  void AddCompute(const Span& span, Task task, std::span<const Interval> stalls);
  void OrderByTime();
  void OrderAsRecorded();

  const Capabilities source_;
  const int first_;
  const int count_;
  int steps_ = 0;
  uint32_t passes_ = 0;
  RankTasks result_;
  std::vector<Interval> intervals_;
};

}  // namespace ndtrace
