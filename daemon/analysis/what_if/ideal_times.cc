#include "daemon/analysis/what_if/ideal_times.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include "base/parallel.h"
#include "base/statistics.h"

namespace ndtrace {
namespace {

// The limit to which the largest values must be cut, for their sum to fall by `excess`.
float LimitThatRemoves(std::vector<float> values, double excess) {
  std::ranges::make_heap(values);
  double cut = 0, count = 0;
  while (!values.empty()) {
    std::ranges::pop_heap(values);
    cut += values.back(), ++count;
    values.pop_back();
    if (!values.empty() && (cut - excess) / count >= values.front()) break;
  }
  return std::max(Share(cut - excess, count), 0.0);
}

}  // namespace

UsualHosts::UsualHosts(const Timeline& timeline, const Replay& replay, int steps)
    : limits_(replay.ranks().size(), std::vector<Limits>(steps)) {
  struct HostStep {
    double kernel_ns = 0;
    float pause_ns = 0;
  };
  constexpr int kWholeJob = -2;
  const std::vector<RankTasks>& ranks = replay.ranks();
  std::vector<std::vector<HostStep>> hosts(ranks.size(), std::vector<HostStep>(steps));
  std::map<int, std::vector<size_t>> by_stage;
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    if (ranks[rank].tasks.empty()) continue;
    for (const Task& task : ranks[rank].tasks) {
      HostStep& host = hosts[rank][task.step];
      host.kernel_ns += Share(task.times.host_ns, ranks[rank].kernels[task.step]);
      host.pause_ns = std::max(host.pause_ns, ExposedPauseNs(task));
    }
    for (const int key : {kWholeJob, timeline.stages[rank]}) by_stage[key].push_back(rank);
  }
  std::map<int, std::vector<HostStep>> usual;  // By stage and step.
  for (const auto& [stage, members] : by_stage) {
    for (int step = 0; step < steps; ++step) {
      std::vector<double> kernel_ns;
      std::vector<float> pause_ns;
      for (const size_t rank : members) {
        kernel_ns.push_back(hosts[rank][step].kernel_ns);
        pause_ns.push_back(hosts[rank][step].pause_ns);
      }
      usual[stage].push_back({Median(std::move(kernel_ns)), Median(std::move(pause_ns))});
    }
  }
  ParallelFor(ranks.size(), [&](size_t rank) {
    const std::vector<Task>& tasks = ranks[rank].tasks;
    for (auto task = tasks.begin(); task != tasks.end();) {
      const int step = task->step, stage = timeline.stages[rank];
      const HostStep& peers = usual.at(by_stage.at(stage).size() > 1 ? stage : kWholeJob)[step];
      std::vector<float> values;
      for (; task != tasks.end() && task->step == step; ++task) values.push_back(task->times.host_ns);
      const double excess_ns = (hosts[rank][step].kernel_ns - peers.kernel_ns) * ranks[rank].kernels[step];
      if (excess_ns >= 1) limits_[rank][step].host_ns = LimitThatRemoves(std::move(values), excess_ns);
      limits_[rank][step].pause_ns = peers.pause_ns;
    }
    return absl::OkStatus();
  }).IgnoreError();
}

IdealTimes::IdealTimes(const Timeline& timeline, const Replay& replay, const ReplayWindow& window,
                       const UsualHosts& hosts, std::span<const KnownFault> faults, bool lengthens)
    : hosts_(hosts),
      lengthens_(lengthens),
      compute_factors_(replay.ranks().size(), std::vector<double>(window.count, 1)) {
  std::vector<std::vector<float>> transfers_ns(transfer_ns_.size());
  std::vector<std::vector<double>> compute_ns(replay.ranks().size(), std::vector<double>(window.count));
  for (size_t rank = 0; rank < replay.ranks().size(); ++rank) {
    for (const Task& task : replay.ranks()[rank].tasks) {
      takes_time_[static_cast<int>(task.phase)] |= task.times.work_ns > 0;
      if (task.communicates()) {
        transfers_ns[KindOf(task)].push_back(task.times.work_ns);
      } else {
        compute_ns[rank][task.step] += task.times.work_ns;
      }
    }
  }
  for (size_t kind = 0; kind < transfer_ns_.size(); ++kind) transfer_ns_[kind] = Median(std::move(transfers_ns[kind]));

  for (int step = 0; step < window.count; ++step) {
    double total_ns = 0, computing = 0;
    for (uint32_t rank = 0; rank < compute_ns.size(); ++rank) {
      double factor = 1;
      // Without kernels a slow GPU looks like more work, which the others would have to take over.
      for (const KnownFault& fault : timeline.capabilities.every_kernel ? faults : faults.first(0)) {
        factor *= fault.fix({rank, window.first + step, Phase::kForward, -1}).gpu;
      }
      compute_factors_[rank][step] = std::min(factor, 1.0);
      total_ns += factor * compute_ns[rank][step];
      computing += compute_ns[rank][step] > 0;
    }
    for (size_t rank = 0; rank < compute_ns.size(); ++rank) {
      double& factor = compute_factors_[rank][step];
      const double even = Share(total_ns, computing * compute_ns[rank][step]);
      factor = lengthens ? even : std::min(factor, even);
    }
  }
}

}  // namespace ndtrace
