#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "daemon/timeline/rank_counters.h"

namespace ndtrace {

struct JobInterval {
  JobTime start_ns, end_ns;
};

// When a rank ran that step of Timeline::steps; nothing if it lacks it.
std::optional<JobInterval> IntervalOfStep(const Timeline& timeline, const Rank& rank, int step);

// One rank's counters during some of its steps. A result is unknown unless samples cover half of that time. Where a
// counter has a series for each thread, means are over all of them, and rises are added up.
class CounterWindow {
 public:
  CounterWindow(const Timeline& timeline, const Rank& rank, const HostCounters& host, std::span<const int> steps);

  // Over time, with each instant given the value of the nearest sample.
  std::optional<double> Mean(const CounterKind& kind, const std::string& port = "") const;
  // The share of the time in which the value is such.
  std::optional<double> ShareWhere(const CounterKind& kind, const std::function<bool(int64_t)>& holds) const;
  // Of a running total, which is taken to rise evenly between samples.
  std::optional<double> RisePerStep(const CounterKind& kind) const;
  // These two are over all samples of the recording.
  std::optional<double> TotalRise(const CounterKind& kind, const std::string& port = "") const;
  std::optional<double> Highest(const CounterKind& kind, const std::string& port = "") const;

  // The host's ports that carry a fair part of its traffic. The others cannot be the job's.
  std::vector<std::string> BusyPorts() const;

  const Rank& rank() const { return *rank_; }
  const std::optional<pb::GpuIdentity>& gpu() const { return gpu_; }
  const std::vector<pb::HardwareEvent>& gpu_events() const { return gpu_events_; }
  const RankCounter* Find(const CounterKind& kind, const std::string& port = "") const;

 private:
  std::optional<double> MeanOf(const CounterKind& kind, const std::string& port,
                               const std::function<double(int64_t)>& value_of) const;
  // How much of the steps lies between these times.
  double Overlap(double from_ns, double to_ns) const;
  double Since(JobTime time) const { return static_cast<double>(time) - origin_ns_; }

  const Rank* rank_;
  std::vector<RankCounter> counters_;
  std::optional<pb::GpuIdentity> gpu_;
  std::vector<pb::HardwareEvent> gpu_events_;
  double origin_ns_ = 0;
  std::vector<std::pair<double, double>> steps_ns_;  // Starts and ends, since the origin.
  double total_ns_ = 0;
};

}  // namespace ndtrace
