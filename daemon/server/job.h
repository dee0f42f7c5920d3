#pragma once

// The daemon's state. Host's lock guards every field that is not said to have a lock of its own. Those other locks are
// held during I/O, so they are never taken while Host's is held.

#include <sys/types.h>

#include <atomic>
#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "daemon/server/gpu_progress.h"
#include "daemon/server/ledger.h"
#include "daemon/server/slowdown.h"
#include "daemon/server/step_window.h"
#include "daemon/store/definitions.h"
#include "daemon/store/spool.h"
#include "proto/capture.pb.h"
#include "proto/control.pb.h"
#include "proto/ingest.pb.h"

namespace ndtrace {

// The id under which an agent sends a recording that it began by itself.
inline constexpr uint64_t kSelfStarted = 1;

// Heartbeats come every 100 ms.
inline constexpr int64_t kUnresponsiveNs = 3 * kSecond;

struct Job;

// Where a process's batches go.
struct Intake {
  std::mutex mutex;  // Guards the rest.
  Definitions definitions;
  RecentOperations ledger;
  GpuProgress gpu;        // Of spool_recording.
  uint64_t sequence = 0;  // Of the latest batch with records.
  std::optional<Spool> spool;
  uint64_t spool_recording = 0;
};

struct TracedProcess {
  uint64_t instance = 0;
  uid_t uid = 0;
  std::weak_ptr<Job> job;
  pid_t pid = 0;
  uint64_t start_ticks = 0;  // 0 if the pid tells nothing about it.
  int64_t to_host_ns = 0;
  std::optional<int> rank;
  int world_size = 0;
  std::string scheduler_hosts;  // SLURM_JOB_NODELIST.
  std::string gpu;
  pb::AgentStatus status;
  std::string refusal;  // Why the daemon last closed its stream.
  uint64_t operations = 0;
  uint64_t operation_bytes = 0;
  size_t held_bytes = 0;  // About what its intake takes up.
  bool ledger_from_start = false;
  Pace pace;
  int64_t heard_ns = 0;
  int64_t operated_ns = 0;  // When its last operation arrived, or else when it first connected.
  int64_t closed_ns = 0;
  std::optional<int64_t> finished_ns;  // When its GPU last finished work, unless some is known to be unfinished.
  uint32_t forced_flushes = 0;
  uint64_t stream = 0;   // The number of its open stream, or 0.
  bool adopted = false;  // What it began by itself has been given to a recording.
  bool dead = false;
  std::vector<pid_t> ancestors;
  bool has_local_rank = false;
  bool communicates = false;
  bool has_workers = false;
  Intake intake;

  // torchrun initialises CUDA to count the GPUs, so it has an agent, but it is no rank and no job.
  bool is_launcher() const { return has_workers && !communicates; }
  // Whether `other` is a rank that this process started. A rank's own helpers inherit its variables instead.
  bool Launched(const TracedProcess& other) const;
  bool ended() const { return dead || status.exiting(); }
  pb::ProcessState State(int64_t now_ns) const;
};

// One process's share of a recording.
struct Member {
  pb::ProcessEntry entry;  // Its tallies are the agent's alone.
  bool answered = false;   // It has stated when it began, so whatever it launches from now on is recorded.
  bool settled = false;    // Nothing more is waited for. Batches that still come are stored, unless entry.finished().
  bool prepared = false;   // It is ready to begin.
  uint64_t repeated_at_request = 0;  // Its Pace::repeated when the recording was asked for.
  std::string absence;               // Why it was given up on.

  // Keeps what is within bounds.
  void SetTallies(const pb::Meta& meta);
  void CountLoss(const RecordCounts& counts, const std::string& cause);
  // For the manifest.
  pb::ProcessEntry Entry() const;
  uint64_t LostRecords() const;
};

// This host's part of a recording.
struct Recording {
  uint64_t id = 0;             // Constant. Agents know it by this, and users by head.recording().
  std::filesystem::path part;  // Constant.
  pb::Manifest head;           // The manifest without its processes and steps.
  StepWindow window;
  std::map<uint64_t, Member> members;
  bool ran_out = false;     // It ended because no process was left to record.
  int64_t keep_ns = 0;      // See StartRequest. Constant once its folder exists.
  int64_t recorded_ns = 0;  // With keep_ns: when records last came,
  int64_t resumed_ns = 0;   // and when they last came after a pause.
  std::optional<pb::AutomaticCapture> automatic;
  bool collected = false;  // It has been fetched since it ended.
  std::optional<int64_t> fetched_ns;
  int64_t disk_bytes = 0;
  bool measured = false;  // Whether disk_bytes was read from the disk after the last write.
  bool stop_asked = false;
  bool save_failed = false;
  std::atomic<bool> discarded = false;  // Nothing in it was wanted, and its folder is removed. Needs no lock to read.
  int64_t save_by_ns = 0;               // When the manifest is next to be written; 0 while it is current.
  std::mutex manifest_mutex;            // Held while the manifest is written.
  std::mutex digest_mutex;              // Held while the digests are.

  bool ended() const { return head.end_ns() != 0; }
  // Whether agents should be recording, or about to.
  bool Wanted(int64_t now_ns) const { return !ended() && (head.stop_ns() == 0 || now_ns < head.stop_ns()); }
  void SaveBy(int64_t time_ns);
  Member& Enrol(const TracedProcess& process);
  pb::Manifest Manifest() const;
};

// What automatic capture knows of a job. Times are host times.
struct JobWatch {
  SlowdownDetector detector;
  uint64_t instance = 0;  // Whose steps it has.
  std::optional<int64_t> slowed_ns;
  std::optional<int64_t> captured_ns;  // When one last began, or was given leave to.
  int64_t retry_at_ns = 0;
  std::optional<pb::StartRequest> sampling;  // The user's request, with every_ns.
  bool sampling_stopped = false;
};

// What the search for stalls knows of a job. Times are host times.
struct JobStall {
  std::optional<int64_t> operated_ns;  // When an operation last arrived.
  int64_t longest_pause_ns = 0;        // Of those that the job came out of.
  int64_t recheck_ns = 0;
  bool stalled = false;
  bool crash_seen = false;
  // This host's snapshot from the stall or the crash, with the name of its folder.
  std::shared_ptr<const pb::JobSnapshot> evidence;
  std::string evidence_name;

  void NoteProgress(int64_t now_ns);
};

struct Job {
  uid_t uid = 0;
  std::string name;
  uint32_t attempt = 0;
  uint32_t restart_count = 0;
  std::map<uint64_t, std::shared_ptr<TracedProcess>> processes;  // Emptied some time after the job has ended.
  std::vector<std::shared_ptr<Recording>> recordings;            // Oldest first; all but the last have ended.
  JobWatch watch;
  JobStall stall;

  bool alive() const;
  bool is_launcher() const;
  // The recording that has not ended, or null.
  std::shared_ptr<Recording> running() const;
  // The latest, but the capture of a slowdown does not hide one that its user has yet to fetch. There must be one.
  std::shared_ptr<Recording> DefaultRecording() const;
  // The longest of its processes' step times, or 0.
  int64_t StepNs() const;
  // All hosts of a job notice trouble at about one time, and each would ask all the others. This is how long this one
  // leaves that to the hosts with lower ranks.
  int64_t TurnNs() const;
  pb::JobSummary Summary(int64_t now_ns) const;
  pb::ProcessStatus Describe(const TracedProcess& process, int64_t now_ns) const;
  // Gives up on members that can send no more, and ends the running recording when its time has come. With
  // `outlives_members`, it stays open for later processes when the present ones have gone.
  void Advance(int64_t now_ns, bool outlives_members);
};

// Job::Describe marks the processes whose steps can be compared, with a lag of 0. This works out their true lags.
void SetLags(const std::vector<pb::HostStatus*>& hosts);

}  // namespace ndtrace
