#pragma once

#include <map>

#include "daemon/node/health/events.h"
#include "daemon/node/history/event_command.h"
#include "daemon/node/history/job_tracker.h"
#include "daemon/node/history/store.h"
#include "daemon/node/monitor/metrics.h"

namespace ndtrace {

// Keeps the record of each job on this host, and runs the command for events. Thread-safe. Its mutex comes before the
// job table's and the jobs'. Only the two queries wait for the disk, and not for long.
class History {
 public:
  // It subscribes to the hardware's events, of which none may be published after it is gone.
  History(const JobTable& jobs, HardwareEvents& hardware);
  // Stores what is known of running jobs, for the next daemon.
  ~History();

  // Call these two several times a second.
  void Poll() ABSL_LOCKS_EXCLUDED(mutex_);
  // The slowdowns and recoveries that this host should announce to their jobs' hosts.
  std::vector<pb::PeerEvent> TakeDueEvents() ABSL_LOCKS_EXCLUDED(mutex_);

  // Returns whether the event was news, and so was added to the job's record.
  absl::StatusOr<bool> Note(const Caller& caller, const pb::PeerEvent& message) ABSL_LOCKS_EXCLUDED(mutex_);
  // For the one host that has announced the event.
  void RunCommand(const pb::JobSelector& job, const pb::Event& event);

  pb::HostHistory Query(const Caller& caller, const pb::HistoryRequest& request) ABSL_LOCKS_EXCLUDED(mutex_);
  pb::HostHealth Health(const pb::HistoryRequest& request) ABSL_LOCKS_EXCLUDED(mutex_);

  HistoryMetrics Metrics() ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  struct Tracked {
    JobTracker tracker;
    bool stored = false;
    bool resumed = false;
  };

  HistoryStore::State store_state() const { return store_ ? store_->state() : HistoryStore::State(); }
  Tracked& Observe(const std::shared_ptr<Job>& job, JobState& state) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Store(Tracked& tracked) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Stores it, adds it to the running jobs that use the GPU, or to all if it is a port's, and runs the command.
  void NoteHardware(const pb::HardwareEvent& hardware) ABSL_LOCKS_EXCLUDED(mutex_);
  void LoadEarlierJobs() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void LogStoreState() ABSL_LOCKS_EXCLUDED(mutex_);
  // Gives the jobs in memory, and then the stored ones, newest first. Returns what the history lacks.
  std::vector<std::string> ForEachJob(const RowFilter& filter, const std::function<bool(pb::JobRecord&)>& visit)
      ABSL_LOCKS_EXCLUDED(mutex_);

  const JobTable& jobs_;
  const std::unique_ptr<const HistoryStore> store_;  // Null if no history is kept on disk.
  EventCommand command_;
  absl::Mutex mutex_;
  std::map<std::weak_ptr<Job>, Tracked, std::owner_less<>> tracked_ ABSL_GUARDED_BY(mutex_);
  // What earlier daemons left, by uid and name, newest first. Nothing is stored until it is known.
  std::optional<std::multimap<std::pair<uid_t, std::string>, pb::JobRecord>> earlier_ ABSL_GUARDED_BY(mutex_);
  decltype(HistoryMetrics::hardware_events) hardware_events_ ABSL_GUARDED_BY(mutex_);
  HistoryStore::State logged_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ndtrace
