#pragma once

#include "daemon/node/jobs/queries.h"
#include "daemon/node/monitor/slowdown.h"

namespace ndtrace {

// Ranks keep in step, so the lowest that makes steps stands for all. The result is null if none does.
const TracedProcess* LowestSteppingRank(const JobState& job);

// Decides when a job is due for an automatic capture, because it has slowed or is sampled. Thread-safe. Its mutex comes
// before the job table's and the jobs'.
class CaptureScheduler {
 public:
  struct DueCapture {
    pb::StartRequest request;
    int64_t step_ns = 0;  // 0 if unknown.
  };

  explicit CaptureScheduler(const JobTable& jobs) : jobs_(jobs) {}

  // Call these several times a second. The first also samples the jobs' step times.
  std::vector<DueCapture> FindSlowedJobs() ABSL_LOCKS_EXCLUDED(mutex_);
  std::vector<DueCapture> FindDueSamples() ABSL_LOCKS_EXCLUDED(mutex_);
  // Succeeds once in an interval, so that only one of a job's hosts begins a capture.
  absl::Status ReserveCapture(const Caller& caller, const pb::PeerClaim& claim) const;
  // Attaches a capture's verdict, or the reason why it has none, to its recording.
  void SaveOutcome(const pb::AutomaticCapture& outcome);

  std::optional<int64_t> UsualStepNs(const std::shared_ptr<Job>& job) ABSL_LOCKS_EXCLUDED(mutex_);
  uint64_t reports_kept() const { return reports_kept_; }
  uint64_t reports_failed() const { return reports_failed_; }

 private:
  struct History {
    SlowdownDetector detector;
    uint64_t instance = 0;  // The process whose steps the detector has.
    uint64_t captures = 0;  // AutomaticCaptureState::count when the detector began.
    std::optional<HostTime> slowed_at;
    HostTime retry_at{};
  };

  History& HistoryOf(const std::shared_ptr<Job>& job, const JobState& state) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const JobTable& jobs_;
  std::atomic<uint64_t> reports_kept_ = 0;
  std::atomic<uint64_t> reports_failed_ = 0;
  absl::Mutex mutex_;
  std::map<std::weak_ptr<Job>, History, std::owner_less<>> histories_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ndtrace
