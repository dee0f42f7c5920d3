#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <vector>

#include "daemon/node/jobs/job.h"
#include "daemon/node/jobs/options.h"

namespace ndtrace {

using JobList = std::vector<std::shared_ptr<Job>>;

// Which jobs this host has, and which job each process belongs to, within each user's limits. Thread-safe.
// Its mutex comes before a job's, so no method but options(), now() and Await may be called with a job locked.
class JobTable {
 public:
  struct Attached {
    std::shared_ptr<Job> job;
    uint64_t stream = 0;
  };

  explicit JobTable(NodeOptions options) : options_(std::move(options)) {}

  const NodeOptions& options() const { return options_; }
  HostTime now() const { return options_.now(); }

  // All jobs, oldest first.
  JobList List() const ABSL_LOCKS_EXCLUDED(mutex_);
  // For jobs that an earlier daemon left on disk.
  std::shared_ptr<Job> FindOrAdd(const JobId& id) ABSL_LOCKS_EXCLUDED(mutex_);
  // Finds or adds the process that opened a stream with `hello`. That stream replaces any other of the process.
  absl::StatusOr<Attached> Attach(uid_t uid, pid_t pid, const pb::Process& hello) ABSL_LOCKS_EXCLUDED(mutex_);
  // Moves a process that has learnt its job's name late, unless that would split a recording.
  void MoveToNamedJob(const pb::Process& hello, Attached& attached) ABSL_LOCKS_EXCLUDED(mutex_);
  // Forgets the user's ended processes until the rest fit in the memory limit, and fails if they do not.
  absl::Status EnforceMemoryLimit(uid_t uid) ABSL_LOCKS_EXCLUDED(mutex_);
  // Finds the processes that launched this one, and whether it launched others.
  void UpdateLaunchers(Job& job, uint64_t instance) ABSL_LOCKS_EXCLUDED(mutex_);
  // Looks up the pids of a job's silent processes, and marks those that have died.
  void DetectDeaths(Job& job) const;
  void ForgetOldJobs() ABSL_LOCKS_EXCLUDED(mutex_);
  // Returns the jobs that were dropped to make room for others, whose recordings the caller must remove.
  JobList TakeEvicted() ABSL_LOCKS_EXCLUDED(mutex_);

  // Waits until `done` holds, as WaitForChange does. Returns false if the daemon is shutting down.
  bool Await(const LockedJob& job, const std::function<bool()>& done) const;
  // Makes Await return false, now and later. Recordings stay open for the next daemon.
  void BeginShutdown() ABSL_LOCKS_EXCLUDED(mutex_);
  bool shutting_down() const { return shutting_down_; }

 private:
  void DetectRestart(uid_t uid, const pb::Process& hello) const ABSL_LOCKS_EXCLUDED(mutex_);
  absl::StatusOr<std::shared_ptr<Job>> JobFor(uid_t uid, const pb::Process& hello)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status MakeRoom(uid_t uid, size_t new_processes) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void MarkLaunchers(Job& job, uint64_t instance) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Visits the user's processes, each with its job locked.
  void ForEachProcess(uid_t uid, const std::function<void(Job&, TracedProcess&)>& visit)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const NodeOptions options_;
  std::atomic<bool> shutting_down_ = false;
  // Once the daemon serves, processes enter and leave a job only while this is held too.
  mutable absl::Mutex mutex_;
  JobList jobs_ ABSL_GUARDED_BY(mutex_);
  JobList evicted_ ABSL_GUARDED_BY(mutex_);
  uint64_t streams_ ABSL_GUARDED_BY(mutex_) = 0;
};

std::string JobNameOf(const pb::Process& process);

}  // namespace ndtrace
