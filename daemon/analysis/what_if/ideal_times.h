#pragma once

// The times that tasks would take in a job with no straggler.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <span>
#include <vector>

#include "daemon/analysis/what_if/what_if.h"

namespace ndtrace {

// Makes a host as quick as its peers in the same step. Those are the hosts of its stage, or of the job if its stage has
// no other. It then takes as long for each kernel as the median one, and none of the pauses that leave its GPU idle is
// longer than the median one's longest. The first alone would let time that queued work hides make up for a pause.
class UsualHosts {
 public:
  UsualHosts(const Timeline& timeline, const Replay& replay, int steps);

  TaskTimes Scale(uint32_t rank, const Task& task, TimeFactors factors) const {
    const Limits& limits = limits_[rank][task.step];
    TaskTimes times = task.Scaled(factors.gpu, factors.host, limits.host_ns);
    const float cut_ns = (1 - factors.host) * (ExposedPauseNs(task) - limits.pause_ns);
    if (cut_ns <= 0) return times;
    times.host_ns = std::clamp(task.times.host_ns - cut_ns, 0.0F, times.host_ns);
    times.after_sync_ns =
        task.surely_synchronised ? std::min(times.after_sync_ns, task.times.after_sync_ns - cut_ns) : kLongAgoNs;
    return times;
  }

 private:
  struct Limits {
    float host_ns = HUGE_VALF;  // For each of the host's times.
    float pause_ns = 0;
  };

  // A task that its launch held up has no gap after its dependencies.
  static float ExposedPauseNs(const Task& task) {
    return task.times.gap_ns == 0 ? std::max(task.times.after_sync_ns, 0.0F) : 0;
  }

  std::vector<std::vector<Limits>> limits_;  // By rank and step.
};

// No rank computes longer in a step than the mean rank would without the faults, no transfer takes longer than the
// median of its kind and size, and no host is slower than usual. Only whole steps of compute are compared, and only
// with the same step of other ranks, so it does not matter how a step is cut into passes or how steps differ.
class IdealTimes {
 public:
  // With `lengthens`, shorter compute and transfers are raised to those times too.
  IdealTimes(const Timeline& timeline, const Replay& replay, const ReplayWindow& window, const UsualHosts& hosts,
             std::span<const KnownFault> faults, bool lengthens);

  TaskTimes operator()(uint32_t rank, const Task& task) const {
    TaskTimes times = hosts_.Scale(rank, task, {task.communicates() ? 1 : compute_factors_[rank][task.step], 0});
    if (task.communicates() && (lengthens_ || times.work_ns > transfer_ns_[KindOf(task)])) {
      times.work_ns = transfer_ns_[KindOf(task)];
    }
    return times;
  }

  bool takes_time(int phase) const { return takes_time_[phase]; }

 private:
  static constexpr size_t kSizes = 65;

  static size_t KindOf(const Task& task) { return static_cast<size_t>(task.phase) * kSizes + task.log2_bytes; }

  const UsualHosts& hosts_;
  const bool lengthens_;
  std::vector<std::vector<double>> compute_factors_;  // By rank and step.
  std::array<float, kPhaseCount * kSizes> transfer_ns_{};
  std::array<bool, kPhaseCount> takes_time_{};
};

}  // namespace ndtrace
