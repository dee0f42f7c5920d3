#pragma once

#include <sys/types.h>

#include <condition_variable>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/clock.h"
#include "daemon/server/disk_budget.h"
#include "daemon/server/job.h"
#include "daemon/server/system.h"

namespace ndtrace {

// Who asks, as the transport vouches for it.
struct Caller {
  uid_t uid = 0;
  bool admin = false;
};

// How far ahead a recording's start and stop are set, so that every agent hears of them in time.
inline constexpr int64_t kLeadNs = 300 * kMillisecond;

// In the state folder, beside the recordings.
inline constexpr char kReportsFolder[] = "reports";
inline constexpr char kLedgersFolder[] = "ledgers";
inline constexpr char kSnapshotsFolder[] = "snapshots";
inline constexpr char kReportText[] = "report.txt";

struct AutomaticOptions {
  double threshold = 0;  // The share by which step time must rise; 0 for no automatic capture.
  uint32_t steps = 10;
  int64_t interval_ns = 1800 * kSecond;  // The least between two of one job.
  // Writes a capture's report into its folder, and gives the verdict.
  std::function<absl::StatusOr<std::string>(const std::filesystem::path& capture)> write_report;
};

struct HostOptions {
  std::string name;
  std::string clock_id;
  int64_t time_namespace_offset_ns = 0;
  // Each recording becomes a capture in here.
  std::filesystem::path state_dir;
  // For `ndtrace-cli run`: all agents form one job with one recording, and state_dir itself is the capture.
  bool single_recording = false;
  std::string launch;  // With single_recording: see Manifest.launch.
  // How long a recording lasts if nobody says; 0 for no limit.
  // One that is to last some steps ends after this long without a new one.
  int64_t default_duration_ns = 600 * kSecond;
  // For recordings that agents begin by themselves.
  RecordingLength self_started_length;
  AutomaticOptions automatic;
  int64_t least_stall_ns = 20 * kSecond;  // A shorter silence is never looked into.

  DiskLimits disk;

  // For each uid. What has ended makes room for what is new.
  size_t max_processes = 1024;
  size_t max_jobs = 1024;
  size_t max_held_bytes = size_t{256} << 20;  // Of names and ledgers.
  size_t max_ended_ledgers = 32;              // Ended jobs that keep their processes' state.

  std::function<int64_t()> now = MonotonicNs;
  std::function<uint64_t(pid_t)> start_ticks = ProcessStartTicks;
  std::function<bool(pid_t)> is_suspended = ProcessIsSuspended;
  std::function<absl::Status(const std::filesystem::path& part)> write_digests;
  std::function<absl::StatusOr<StepCount>(const std::filesystem::path& part)> count_steps;
  std::function<void(const std::string&)> log = [](const std::string& /*line*/) {};
};

// One stream from an agent. It belongs to the thread that reads that stream.
struct AgentStream {
  uid_t uid = 0;
  pid_t pid = 0;
  std::shared_ptr<TracedProcess> process;
  uint64_t number = 0;
  std::optional<std::string> directive;  // The latest sent, serialised.
};

// What a coordinating daemon settles for all hosts.
struct RecordingPlan {
  uint64_t id = 0;
  int64_t begin_ns = 0;  // Host time.
  pb::Roster roster;
  uint32_t place = 0;
  std::string clock_reference;  // The clock_id of the daemon to be probed, if any.
};

struct PartFiles {
  struct File {
    pb::FileHead head;  // A digest may be replaced at any time, so its size is left to whoever opens it.
    std::filesystem::path path;
  };
  pb::PartHead head;
  std::vector<File> files;
  std::shared_ptr<const std::filesystem::path> snapshot;  // The files' folder, if it lasts only as long as this.
};

struct SlowedJob {
  pb::JobSelector job;
  Slowdown slowdown;
};

struct DueSample {
  pb::StartRequest request;
  int64_t step_ns = 0;  // 0 if unknown.
};

struct HostMeasures {
  struct OfJob {
    pb::HostStatus status;
    pb::ClockProbes probes;  // Of its running recording.
    uint64_t automatic_captures = 0;
    std::optional<int64_t> usual_step_ns;
  };
  std::vector<OfJob> jobs;  // The live ones, oldest first.
  uint64_t unsaved_recordings = 0;
  uint64_t reports_kept = 0;
  uint64_t reports_failed = 0;
};

// The jobs and recordings of one host. Thread-safe. No file is written while its lock is held, so a slow disk delays
// only the streams that are being recorded.
class Host {
 public:
  explicit Host(HostOptions options) : options_(std::move(options)), disk_(options_.disk) {}

  const std::string& name() const { return options_.name; }
  const HostOptions& options() const { return options_; }
  int64_t now() const { return options_.now(); }

  // Takes up the recordings that an earlier daemon left. Call it before anything else.
  void Restore();
  // Notices deaths and deadlines, and keeps the manifests current. Call it several times a second.
  void Tick();
  // Ends the recordings that hold the steps they were asked for. Call it as often, on a thread of its own: it is slow.
  void CountSteps();
  // Removes recordings for their age or for room, and ends those that have none left. Call it as often, likewise.
  void KeepDisk(std::optional<uid_t> starting = std::nullopt);
  // Ends the waits of Start and Stop, now and later. Recordings stay open for the next daemon.
  void Interrupt();
  // Writes each manifest that is behind.
  void Flush();

  // Takes in a batch, and gives the directive to send if there is a new one. After an error, the stream must be closed.
  absl::StatusOr<std::optional<pb::Directive>> Receive(AgentStream& stream, const pb::Batch& batch);
  void Close(AgentStream& stream);

  pb::HostJobs Jobs(const Caller& caller);
  absl::StatusOr<pb::HostStatus> Status(const Caller& caller, const pb::JobSelector& selector);
  absl::StatusOr<pb::HostFound> Find(const Caller& caller, const pb::PeerFind& request);
  absl::Status Join(const Caller& caller, const pb::PeerJoin& request);
  // Waits for the processes' answers. If none takes part, the result says why, and no recording is left.
  absl::StatusOr<pb::HostStart> Start(const Caller& caller, const pb::StartRequest& request, const RecordingPlan& plan);
  // Waits for the last batches. With an `id`, it is that recording which is stopped.
  absl::StatusOr<pb::HostStop> Stop(const Caller& caller, const pb::JobSelector& selector, int64_t stop_ns,
                                    uint64_t id = 0, bool sampling_goes_on = false);
  // Brings the manifest and digests up to date, and lists what to send.
  absl::StatusOr<PartFiles> Fetch(const Caller& caller, const pb::FetchRequest& request);

  // Samples step times, and gives the jobs that are due an automatic capture. Call it several times a second.
  std::vector<SlowedJob> FindSlowedJobs();
  std::vector<DueSample> FindDueSamples();
  absl::Status Claim(const Caller& caller, const pb::PeerClaim& claim);
  void KeepOutcome(const pb::AutomaticCapture& outcome);
  HostMeasures Measures();

  // This host's share of the job's snapshot. If the job is silent and being recorded, it waits for a forced flush.
  absl::StatusOr<pb::JobSnapshot> SnapshotLedgers(const Caller& caller, const pb::JobSelector& selector);
  // The jobs whose silence is due to be judged. Call it several times a second, and one of the next two after it.
  std::vector<pb::JobSelector> FindSilentJobs();
  // Keeps the last ledgers of crashed jobs, and brings the files of all evidence up to date.
  void SaveEvidence();
  // With single_recording: puts a snapshot into the part.
  void SaveOwnSnapshot();
  absl::Status TakeVerdict(const Caller& caller, const pb::PeerVerdict& verdict);

  bool IsRecording(uint64_t recording);
  // Does nothing unless that recording is running.
  void KeepProbe(uint64_t recording, const pb::ClockExchange& exchange);

 private:
  using Lock = std::unique_lock<std::mutex>;
  enum class Purpose { kInspect, kStop, kFetch };
  struct Stored;
  struct Held {
    std::shared_ptr<Job> job;
    std::shared_ptr<Recording> recording;
  };

  // These need the lock.
  absl::StatusOr<std::shared_ptr<Job>> Select(const Caller& caller, const pb::JobSelector& selector, Purpose purpose);
  // The recording with that id or, if it is 0, the job's latest.
  absl::StatusOr<Held> SelectRecording(const Caller& caller, const pb::JobSelector& selector, Purpose purpose,
                                       uint64_t id);
  pb::HostStatus StatusOf(const Job& job) const;
  absl::Status Attach(AgentStream& stream, const pb::Process& hello);
  absl::StatusOr<std::shared_ptr<Job>> JobFor(uid_t uid, const pb::Process& hello);
  void MarkLaunchers(TracedProcess& process);
  // Forgets ended processes until the user is within their limits.
  absl::Status MakeRoom(uid_t uid, size_t new_processes);
  void ChargeDisk(const Job& job, Recording& recording, int64_t bytes);
  std::filesystem::path ReportFolder(const Recording& recording) const;
  void Forget(Job& job);
  void ForgetOldJobs();
  std::shared_ptr<Recording> Running(uint64_t recording) const;
  void CheckLife(TracedProcess& process, uint64_t start_ticks);
  void Adopt(Job& job, TracedProcess& process, const pb::Batch& batch);
  std::shared_ptr<Recording> Open(Job& job, const RecordingPlan& plan, pb::Level level, const RecordingLength& length);
  void Account(Job& job, TracedProcess& process, const pb::Batch& batch, Recording* target, const Stored& stored);
  pb::Directive DirectiveFor(const Job& job, const TracedProcess& process) const;
  // Lets steps to be skipped pass unrecorded, if there are many and the ledger can count them.
  bool Postpone(const Job& job, Recording& recording) const;
  // Begins a postponed recording when it is time. If it replaces a recording, that is returned, to be discarded.
  std::shared_ptr<Recording> FollowLedger(Job& job);
  void TakeCount(const Job& job, Recording& recording, const StepCount& count);
  // Applies what a request says beyond the manifest. The recording began `age_ns` ago.
  void TakeRequest(Job& job, Recording& recording, const pb::StartRequest& request, int64_t age_ns) const;
  void RestoreRequest(Job& job, Recording& recording, int64_t age_ns) const;
  void ExtendLimit(Recording& recording) const;
  void RestorePart(const std::filesystem::path& part, pb::Manifest manifest);
  void RestoreEvidence();
  std::shared_ptr<Job> RestoredJob(uid_t uid, const std::string& name, uint32_t attempt);
  int64_t StallThresholdNs(const Job& job) const;
  static void KeepEvidence(Job& job, pb::JobSnapshot snapshot);

  // These give it up for a while.
  // Gives the instances that have sent all their records.
  std::set<uint64_t> ForceFlush(Lock& lock, Job& job, const std::set<uint64_t>& instances);
  pb::HostSnapshot TakeSnapshot(Lock& lock, Job& job, int64_t force_after_ns);
  pb::JobSnapshot SnapshotOf(Lock& lock, Job& job, int64_t force_after_ns);
  // False if interrupted.
  bool Await(Lock& lock, Job& job, const std::function<bool()>& done);

  // These must be called without it.
  absl::StatusOr<Stored> Store(TracedProcess& process, const pb::Batch& batch, Recording* target, bool has_room);
  absl::Status Save(Recording& recording);
  static absl::Status SaveRequest(const Recording& recording, const pb::StartRequest& request);
  // A part whose segments outlast their removal from the recording.
  absl::StatusOr<std::shared_ptr<const std::filesystem::path>> Snapshot(const Recording& recording,
                                                                        const pb::Manifest& manifest) const;
  void SaveDue(int64_t due_ns);
  void Discard(Job& job, const std::shared_ptr<Recording>& recording);

  const HostOptions options_;
  std::mutex disk_mutex_;  // Held throughout KeepDisk, and taken before the other.
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<std::shared_ptr<Job>> jobs_;                        // Oldest first.
  std::map<uint64_t, std::shared_ptr<TracedProcess>> processes_;  // Those of jobs_, by instance.
  DiskBudget disk_;
  std::vector<Held> forgotten_;           // Of jobs that made way for others, until their folders are removed.
  std::set<std::string> saved_evidence_;  // Folders in kLedgersFolder.
  int64_t take_stock_ns_ = 0;
  bool disk_is_short_ = false;
  uint64_t streams_ = 0;
  uint64_t reports_kept_ = 0;
  uint64_t reports_failed_ = 0;
  bool interrupted_ = false;
};

}  // namespace ndtrace
