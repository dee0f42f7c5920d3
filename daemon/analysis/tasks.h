#pragma once

// Turns one rank's spans into the tasks of a replay.

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "daemon/timeline/timeline.h"

namespace ndtrace {

struct TaskTimes {
  double gap_ns;
  double work_ns;
};

struct Task {
  float gap_ns = 0;
  float work_ns = 0;  // A transfer, or a run of compute kernels with the short pauses between them.
  float host_ns = 0;  // How much of gap_ns and work_ns the host was late for.
  uint32_t first_meeting = 0;
  int32_t group = -1;
  uint32_t kind = 0;  // Of compute, its pass on this rank. Of communication, its size's logarithm.
  uint16_t meetings = 0;
  uint16_t step = 0;  // Within the replay.
  Phase phase = Phase::kCompute;
  bool needs_peers = false;

  bool communicates() const { return !IsComputePhase(phase); }

  // With the GPU's time and the host's lateness each multiplied by a factor.
  [[gnu::always_inline]] TaskTimes Scaled(double gpu, double host) const {
    const double before_ns = std::clamp(gap_ns, 0.0F, host_ns);
    const double within_ns = communicates() ? 0 : std::min<double>(host_ns - before_ns, work_ns);
    return {gap_ns + (host - 1) * before_ns, gpu * (work_ns - within_ns) + host * within_ns};
  }
};

struct RankTasks {
  std::vector<Task> tasks;
  std::vector<uint32_t> events;  // In order. Twice a task's index for its beginning, and one more for its end.
  std::vector<uint64_t> meetings;
  int64_t start_ns = 0;
};

// Makes the tasks of `count` steps from `first`, or none if the rank lacks one. It takes a rank's stretches in order.
class TaskMaker {
 public:
  TaskMaker(const Timeline& timeline, int first, int count);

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
  void Chain();

  const bool sampled_;
  const int first_;
  const int count_;
  int steps_ = 0;
  uint32_t passes_ = 0;
  RankTasks made_;
  std::vector<Interval> intervals_;
};

}  // namespace ndtrace
