#pragma once

#include <map>
#include <memory>
#include <optional>

#include "daemon/node/health/counter_log.h"
#include "daemon/node/health/events.h"
#include "daemon/node/health/reader_thread.h"
#include "daemon/node/jobs/job_table.h"
#include "proto/snapshot.pb.h"

namespace ndtrace {

// Has the host's GPUs, ports and recorded processes read, publishes their events, and gives each recording its
// counters. It never waits for a reader. Thread-safe; no job may be locked during its calls.
class HealthMonitor {
 public:
  HealthMonitor(const JobTable& jobs, HardwareEvents& events) : jobs_(jobs), events_(events) {}

  // Starts the readers' threads. Without this there are no counters and no events.
  void Start(const HealthSources& sources) ABSL_LOCKS_EXCLUDED(mutex_);
  // Takes in what has been read. Call it several times a second, from one thread. It touches no file.
  void Collect() ABSL_LOCKS_EXCLUDED(mutex_);
  // Writes the counters of the recordings that have ended or have not been written for a while, or else of all.
  void SaveCounters(bool all = false) ABSL_LOCKS_EXCLUDED(save_mutex_, mutex_);
  // Adds the identities of the processes' GPUs, and the events since the job appeared.
  void AddToSnapshot(const Job& job, pb::HostSnapshot& host) const ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  struct Source {
    std::unique_ptr<ReaderThread> thread;
    const char* when_stuck;  // See pb::Counters::unread.
    Readings latest;
  };
  struct RecordingLog {
    CounterLog log;
    std::shared_ptr<Job> job;
    bool running = true;
    std::optional<HostTime> saved_at;
    std::shared_ptr<const HostCounters> earlier;  // What the file held before this log's first write.
  };
  struct JobView;

  static JobView Describe(const std::shared_ptr<Job>& job, HealthDemand& demand);
  void UpdateLog(const JobView& view, const std::vector<Readings>& fresh, const std::vector<pb::HardwareEvent>& events)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Save(const std::shared_ptr<PartFolder>& folder) ABSL_EXCLUSIVE_LOCKS_REQUIRED(save_mutex_)
      ABSL_LOCKS_EXCLUDED(mutex_);

  const JobTable& jobs_;
  HardwareEvents& events_;
  absl::Mutex save_mutex_ ABSL_ACQUIRED_BEFORE(mutex_);  // Admits one writer at a time.
  mutable absl::Mutex mutex_;
  std::vector<Source> sources_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, pb::GpuIdentity> gpus_ ABSL_GUARDED_BY(mutex_);  // By UUID; all that were ever seen.
  std::map<std::shared_ptr<const Job>, HostTime, std::owner_less<>> appeared_at_ ABSL_GUARDED_BY(mutex_);
  std::optional<HostTime> last_job_at_ ABSL_GUARDED_BY(mutex_);
  std::map<std::shared_ptr<PartFolder>, RecordingLog, std::owner_less<>> logs_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ndtrace
