#pragma once

#include "daemon/node/monitor/capture_scheduler.h"

namespace ndtrace {

// Users choose their jobs' names and ranks, so there are limits to how many of them become labels.
inline constexpr size_t kMaxMetricJobs = 64;
inline constexpr size_t kMaxMetricRanks = 256;

struct JobMetrics {
  pb::HostStatus status;
  pb::ClockProbes probes;  // Those of its running recording.
  uint64_t automatic_captures = 0;
  std::optional<int64_t> usual_step_ns;
};

struct HistoryMetrics {
  bool writable = true;
  uint64_t losses = 0;
  uint64_t commands_succeeded = 0;
  uint64_t commands_failed = 0;
  std::map<std::pair<std::string, std::string>, uint64_t> hardware_events;  // By kind and GPU.
};

struct NodeMetrics {
  HistoryMetrics history;
  std::vector<JobMetrics> jobs;  // The live ones, oldest first.
  uint64_t unsaved_recordings = 0;
  uint64_t reports_kept = 0;
  uint64_t reports_failed = 0;
};

NodeMetrics CollectMetrics(const JobTable& jobs, CaptureScheduler& captures);
// The result is in Prometheus's text format.
std::string RenderMetrics(NodeMetrics metrics, const std::filesystem::path& state_dir);

}  // namespace ndtrace
