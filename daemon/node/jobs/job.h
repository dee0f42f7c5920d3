#pragma once

// A job on this host, with its processes and recordings. Each job has its own mutex, and LockedJob is the only way to
// its state. No pointer into that state outlives the lock: a process is found again by its instance id, and a recording
// by its PartFolder. Either may be gone by then.

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "daemon/node/jobs/process_data.h"
#include "daemon/node/jobs/step_window.h"
#include "proto/control.pb.h"

namespace ndtrace {

// The id under which an agent sends a recording that it began by itself.
inline constexpr uint64_t kSelfStarted = 1;

struct TracedProcess {
  uint64_t instance = 0;
  uid_t uid = 0;
  pid_t pid = 0;
  uint64_t start_ticks = 0;  // 0 if the pid cannot be used to tell whether it lives.
  int64_t to_host_ns = 0;    // Added to a ProcessTime, this gives the HostTime.
  std::optional<GlobalRank> launcher_rank;
  int launcher_world_size = 0;
  // The launcher's, unless the process has only inherited those. See JobState::UpdateRanks.
  std::optional<GlobalRank> rank;
  int world_size = 0;
  std::string scheduler_hosts;  // SLURM_JOB_NODELIST.
  std::string gpus;
  std::vector<pid_t> ancestors;
  std::string local_rank;    // LOCAL_RANK.
  bool has_workers = false;  // It is an ancestor of a rank.
  pb::AgentStatus status;
  std::string refusal;  // Why the daemon last closed its stream.
  HostTime last_batch_at{};
  HostTime last_operation_at{};  // Before its first operation, this is when it first connected.
  HostTime closed_at{};
  uint32_t forced_flushes = 0;
  HostTime flush_asked_at{};  // When forced_flushes last rose.
  uint32_t stack_requests = 0;
  int stack_waiters = 0;
  std::shared_ptr<const pb::ProcessStacks> stacks;  // Its latest answer, only while some request waits.
  uint64_t stream = 0;                              // The number of its open stream, or 0.
  bool self_started = false;  // It began to record by itself, and has been assigned a recording for that.
  bool dead = false;
  bool suspended = false;  // Since its last batch, it has been found stopped by a signal or a debugger.
  LedgerSummary ledger;
  std::shared_ptr<ProcessData> data = std::make_shared<ProcessData>();  // Use it only with the job unlocked.

  // torchrun initialises CUDA to count the GPUs, so it has an agent, but it is not a rank.
  bool is_launcher() const { return has_workers && !ledger.has_communicators; }
  // Whether `other` is a rank that this process started. A rank's own helpers inherit its variables instead.
  bool Launched(const TracedProcess& other) const;
  bool ended() const { return dead || status.exiting(); }
  ProcessTime OnOwnClock(HostTime time) const { return ProcessTime{static_cast<int64_t>(time) - to_host_ns}; }
  pb::ProcessState State(HostTime now) const;
  // Whether its heartbeats go on while a forced flush does not return.
  bool RecordsAreWithheld(HostTime now) const;
  // Whether it is silent or disconnected, so that its pid should be looked up.
  bool MayHaveDied(HostTime now) const;
  // `present_start_ticks` is what its pid has now.
  void MarkIfDead(uint64_t present_start_ticks, HostTime now);
};

// One process's part in a recording.
struct RecordedProcess {
  pb::ProcessEntry entry;            // Its tallies exclude what the daemon lost.
  bool prepared = false;             // It is ready to begin.
  bool began = false;                // It has stated when it began, so whatever it launches from now on is recorded.
  bool done = false;                 // Nothing more is awaited. Late batches are stored unless entry.finished().
  uint64_t repeated_at_request = 0;  // Its StepProgress::repeated when the recording was requested.
  uint32_t unwritten = 0;            // Batches that wait for the disk,
  HostTime written_at{};             // and since when none of them has been written.
  std::string give_up_reason;

  // Takes the agent's counts, with a bound on the causes of loss.
  void SetTallies(const pb::Meta& meta);
  void CountLoss(const RecordCounts& counts, const std::string& cause);
  pb::ProcessEntry ManifestEntry() const;
  uint64_t LostRecords() const;
};

// This host's part of a recording.
struct Recording {
  uint64_t id = 0;  // Agents know it by this, and users by head.recording(), which changes if hosts join theirs.
  std::shared_ptr<PartFolder> folder;
  pb::Manifest head;  // The manifest without its processes and steps.
  StepWindow window;
  std::map<uint64_t, RecordedProcess> processes;  // By instance.
  bool detach = false;
  bool stop_requested = false;
  bool ran_out_of_processes = false;  // It ended because no process was left to record.
  int64_t keep_ns = 0;                // Not 0 in a rolling recording; see StartRequest.
  HostTime last_records_at{};         // With keep_ns: when records last came.
  HostTime resumed_at{};              // With keep_ns: when records last came after a pause.
  std::optional<pb::AutomaticCapture> automatic;
  bool is_sample = false;  // It is automatic, and of `start --every`.
  bool fetched_after_end = false;
  std::optional<HostTime> fetched_at;
  int64_t disk_bytes = 0;
  bool disk_bytes_exact = false;    // The folder was measured after the last write.
  std::optional<HostTime> save_at;  // When the manifest is to be written; nothing while the file is current.
  bool save_failed = false;

  HostTime begin() const { return HostTime{head.begin_ns()}; }
  HostTime stop() const { return HostTime{head.stop_ns()}; }
  bool ended() const { return head.end_ns() != 0; }
  // Whether agents should be recording at that time, or about to.
  bool IsActive(HostTime time) const { return !ended() && (head.stop_ns() == 0 || time < stop()); }
  // The time since it began, by the wall clock, which outlasts a reboot.
  int64_t AgeNs() const;
  void SaveBy(HostTime time) { save_at = std::min(save_at.value_or(time), time); }
  // Replaces the default limit. A time of 0 means no limit.
  void StopAt(HostTime time, HostTime now);
  // Adds the process, or brings its entry up to date.
  RecordedProcess& Enroll(const TracedProcess& process);
  pb::Manifest Manifest() const;
};

struct AutomaticCaptureState {
  uint64_t count = 0;
  std::optional<HostTime> latest_at;         // When a capture was last begun or reserved.
  std::optional<pb::StartRequest> sampling;  // The user's `start --every`.
  bool sampling_stopped = false;
};

struct StallState {
  std::optional<HostTime> last_operation_at;
  int64_t longest_pause_ns = 0;  // The longest that the job has recovered from.
  HostTime recheck_at{};
  bool stalled = false;
  bool crash_seen = false;
  // This host's snapshot from the stall or the crash, and the name of its folder.
  std::shared_ptr<const pb::JobSnapshot> evidence;
  std::string evidence_name;
  size_t evidence_bytes = 0;  // About what it takes in memory.

  void KeepEvidence(pb::JobSnapshot snapshot, std::string name);
  // Whether there is evidence from a time when some process still ran, rather than from after a crash.
  bool HasEvidenceOfStall() const;
  void NoteProgress(HostTime now);
};

struct JobId {
  uid_t uid = 0;
  std::string name;
  uint32_t attempt = 0;
};

struct JobState {
  const JobId& id;
  // A recording that stays open waits for later processes when its present ones have gone, as under `run`.
  const bool recordings_stay_open;
  uint32_t restart_count = 0;
  std::map<uint64_t, TracedProcess> processes;  // By instance. They are forgotten some time after the job has ended.
  std::vector<Recording> recordings;            // Oldest first. All but the last have ended.
  AutomaticCaptureState captures;
  StallState stall;
  pb::JobCondition condition;  // History keeps it current.

  bool alive() const;
  bool is_launcher() const;
  bool is_recording() const { return !recordings.empty() && !recordings.back().ended(); }
  // These return null if there is none.
  Recording* running() { return is_recording() ? &recordings.back() : nullptr; }
  Recording* FindRecording(const PartFolder& folder);
  TracedProcess* FindProcess(uint64_t instance);

  // Workers that a task has started, as with mp.spawn, all inherit the task's rank. Processes with one launcher's rank
  // and different ranks in a communicator get the latter.
  void UpdateRanks();

  // The longest step time of its processes, or 0.
  int64_t StepNs() const;
  // All hosts of a job notice trouble at about the same time, and each would ask all the others. This is how long this
  // host waits, so that the one with the lowest rank goes first.
  int64_t BackoffNs() const;
  pb::JobSummary Summary(HostTime now) const;
  pb::ProcessStatus Describe(const TracedProcess& process, HostTime now) const;
  // Gives up on processes that can send no more, and ends the running recording when its time has come.
  void EndRecordingIfDue(HostTime now);
};

class Job {
 public:
  Job(JobId id, uint32_t restart_count, bool recordings_stay_open)
      : id_(std::move(id)), state_{id_, recordings_stay_open, restart_count} {}

  const JobId& id() const { return id_; }
  // Wakes the threads that are in LockedJob::WaitForChange.
  void NotifyChange() { changed_.SignalAll(); }

 private:
  friend class LockedJob;

  const JobId id_;
  absl::Mutex mutex_;
  absl::CondVar changed_;
  JobState state_ ABSL_GUARDED_BY(mutex_);
};

// Holds a job's mutex while it lives. A thread locks one job at a time, and does no I/O meanwhile.
class ABSL_SCOPED_LOCKABLE LockedJob {
 public:
  explicit LockedJob(Job& job) ABSL_EXCLUSIVE_LOCK_FUNCTION(job.mutex_)
      : job_(job), lock_(&job.mutex_), state_(job.state_) {}
  ~LockedJob() ABSL_UNLOCK_FUNCTION() {}

  JobState& operator*() const { return state_; }
  JobState* operator->() const { return &state_; }
  // Releases the mutex while it waits, which invalidates all pointers to the job's processes and recordings.
  void WaitForChange(absl::Duration timeout) const { job_.changed_.WaitWithTimeout(&job_.mutex_, timeout); }

 private:
  Job& job_;
  const absl::MutexLock lock_;
  JobState& state_;
};

// JobState::Describe gives a lag of 0 to each process whose steps can be compared. This fills in their true lags.
void SetLags(const std::vector<pb::HostStatus*>& hosts);

}  // namespace ndtrace
