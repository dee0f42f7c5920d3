#pragma once

#include <optional>
#include <vector>

#include "daemon/node/jobs/job.h"
#include "daemon/node/jobs/options.h"
#include "daemon/node/monitor/slowdown.h"

namespace ndtrace {

// A job's step times keep to this many points, by making each stand for a longer time as the job goes on.
inline constexpr int kMaxStepPoints = 240;

// Follows one job on this host, keeps its record, and notices when it slows or recovers. Not thread-safe.
class JobTracker {
 public:
  struct Now {
    HostTime host{};
    int64_t wall_ns = 0;

    int64_t WallOf(HostTime time) const { return wall_ns - (host - time); }
  };

  // Call it several times a second. It also sets the job's condition.
  void Observe(JobState& job, Now now, const NodeOptions& options);
  // Goes on with a record of an earlier daemon, if that is of this job.
  bool Resume(const JobState& job, const pb::JobRecord& earlier);

  // The slowdown or recovery that this host should announce now, if any.
  std::optional<pb::Event> TakeDueEvent(const JobState& job, HostTime now, double threshold);
  void Add(const pb::Event& event, JobState& job, HostTime now);
  void SetCheck(const pb::StragglerCheck& check, JobState& job, HostTime now);

  // Whether it is known to be a job, and neither a launcher nor a process that has yet to learn its job's name.
  bool is_job() const { return is_job_; }
  const pb::JobRecord& record() const { return record_; }
  // Whether the record has changed enough to be stored again. It counts as stored afterwards.
  bool TakeChange(HostTime now);

 private:
  void NoteProcesses(const JobState& job, Now now, const std::string& host);
  void NoteSteps(const TracedProcess& process, Now now);
  void AddStepPoint(uint64_t end_ms, uint64_t steps, int64_t step_ns);
  std::optional<pb::Event> FindEvent(const JobState& job, double threshold) const;

  pb::JobRecord record_;
  bool is_job_ = false;
  bool changed_ = false;
  HostTime saved_at_{};
  HostTime check_expires_at_{};

  uint64_t instance_ = 0;  // The process whose steps are followed.
  StepProgress progress_;
  StepProgress at_last_point_;
  int64_t point_ns_ = SlowdownDetector::kShortestSampleNs;  // The least time that a new point stands for.
  uint64_t last_point_ms_ = 0;
  bool has_earlier_points_ = false;  // Some are from an earlier daemon.
  SlowdownDetector detector_;

  uint64_t repeated_at_stall_ = 0;
  HostTime stall_noted_at_{};
  std::optional<HostTime> due_since_;
};

}  // namespace ndtrace
