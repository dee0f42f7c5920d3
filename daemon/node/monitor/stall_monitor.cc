#include "daemon/node/monitor/stall_monitor.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "base/status.h"
#include "daemon/analysis/hang/hang.h"
#include "daemon/node/monitor/stack_requests.h"
#include "daemon/store/snapshot_file.h"

namespace ndtrace {
namespace {

constexpr size_t kMaxEvidenceBytes = size_t{8} << 20;
constexpr int64_t kStepsInAStall = 4;
// PyTorch's watchdog ends a job after 10 minutes.
constexpr int64_t kLatestStallNs = 240 * kSecond;
constexpr int64_t kLongestRecheckNs = 60 * kSecond;
// A GPU that finished work within this time, which is three ordinary flushes, is busy.
constexpr int64_t kGpuBusyNs = 1500 * kMillisecond;
constexpr int64_t kForcedFlushWaitNs = kSecond;
// This keeps the snapshot of a very large job to some 50 MB.
constexpr size_t kMaxOperationsOfAJob = size_t{32} << 20;

pb::ProcessSnapshot::State SnapshotStateOf(const TracedProcess& process, HostTime now) {
  switch (process.State(now)) {
    case pb::PROCESS_EXITED:
      return pb::ProcessSnapshot::EXITED;
    case pb::PROCESS_DEAD:
      return pb::ProcessSnapshot::DEAD;
    case pb::PROCESS_OFF:
      return pb::ProcessSnapshot::UNWATCHED;
    case pb::PROCESS_UNRESPONSIVE:
      return pb::ProcessSnapshot::SILENT;
    default:
      return pb::ProcessSnapshot::RUNNING;
  }
}

pb::ProcessSnapshot DescribeLiveness(const TracedProcess& process, HostTime now) {
  pb::ProcessSnapshot result;
  if (process.rank) result.set_rank(*process.rank);
  result.set_world_size(process.world_size);
  result.set_pid(process.pid);
  result.set_gpu(process.gpus);
  result.set_state(SnapshotStateOf(process, now));
  result.set_silent_ns(now - process.last_batch_at);
  if (process.ended()) result.set_gone_ns(process.closed_at >= process.last_batch_at ? now - process.closed_at : 0);
  result.set_ended_suspended(process.dead && process.suspended);
  result.set_quiet_ns(now - process.last_operation_at);
  result.set_step_ns(process.ledger.progress.step_ns);
  result.set_lost_operations(process.status.ledger_lost());
  return result;
}

// Processes by instance, sorted by what is known of their GPUs.
struct GpuChecks {
  std::set<uint64_t> busy, asked_to_flush, flushed;
};

// A forced flush costs the recording the times of whatever is running, so it is only asked of GPUs that stand still.
GpuChecks FlushIdleGpus(const JobTable& jobs, const LockedJob& job, int64_t flush_after_ns) {
  GpuChecks gpus;
  if (!job->is_recording()) return gpus;
  const HostTime now = jobs.now();
  const int64_t silence_ns = job->stall.last_operation_at ? now - *job->stall.last_operation_at : kLeastHangNs;
  const bool silent = now - job->running()->begin() >= kGpuBusyNs && silence_ns >= flush_after_ns;
  for (auto& [instance, process] : job->processes) {
    if (process.State(now) != pb::PROCESS_RECORDING) continue;
    if (process.ledger.gpu_finished_at && now - *process.ledger.gpu_finished_at < kGpuBusyNs) {
      gpus.busy.insert(instance);
    } else if (silent) {
      gpus.asked_to_flush.insert(instance);
      if (process.forced_flushes <= process.status.flushes_done()) process.flush_asked_at = now;
      process.forced_flushes = process.status.flushes_done() + 1;
    }
  }
  jobs.Await(job, [&] {
    for (const uint64_t instance : gpus.asked_to_flush) {
      const TracedProcess* process = job->FindProcess(instance);
      if (process != nullptr && process->status.flushes_done() >= process->forced_flushes)
        gpus.flushed.insert(instance);
    }
    return gpus.flushed == gpus.asked_to_flush || jobs.now() >= now + kForcedFlushWaitNs;
  });
  return gpus;
}

// Whether the job's saved evidence says more than its processes do now.
bool PrefersEvidence(const JobState& job) {
  bool any_operated = false, any_of_those_ended = false;
  for (const auto& [instance, process] : job.processes) {
    any_operated |= process.ledger.operations > 0;
    any_of_those_ended |= process.ledger.operations > 0 && process.ended();
  }
  if (!job.stall.evidence) return false;
  const bool some_forgotten = !job.alive() && job.processes.size() < job.stall.evidence->hosts(0).processes_size();
  return !any_operated || some_forgotten || (job.stall.stalled && any_of_those_ended);
}

// This host's share of what the hang analysis needs, or the job's saved evidence if that says more. If the job is being
// recorded and has been silent for `flush_after_ns`, this first waits for its agents to force a flush of CUPTI.
// The job must not be locked.
pb::JobSnapshot SnapshotJob(const JobTable& jobs, const HealthMonitor& health, Job& job, int64_t flush_after_ns,
                            bool with_stacks = true) {
  pb::JobSnapshot snapshot;
  snapshot.set_name(job.id().name);
  snapshot.set_uid(job.id().uid);
  snapshot.set_attempt(job.id().attempt);
  pb::HostSnapshot& host = *snapshot.add_hosts();
  host.set_host(jobs.options().name);
  GpuChecks gpus;
  std::vector<TracedProcess> copies;
  std::map<uint64_t, pb::ProcessStacks> stacks;
  {
    const LockedJob locked(job);
    if (PrefersEvidence(*locked)) return *locked->stall.evidence;
    if (with_stacks) stacks = RequestStacks(jobs, locked);
    gpus = FlushIdleGpus(jobs, locked, flush_after_ns);
    host.set_wall_ns(absl::GetCurrentTimeNanos());
    for (const auto& [instance, process] : locked->processes) {
      if (!process.is_launcher()) *host.add_processes() = DescribeLiveness(copies.emplace_back(process), jobs.now());
    }
  }
  for (size_t i = 0; i < copies.size(); ++i) {
    const TracedProcess& process = copies[i];
    pb::ProcessSnapshot& result = *host.mutable_processes(i);
    const bool lives = result.state() == pb::ProcessSnapshot::RUNNING || result.state() == pb::ProcessSnapshot::SILENT;
    if (lives && process.start_ticks != 0 && jobs.options().is_suspended(process.pid)) {
      result.set_state(pb::ProcessSnapshot::SUSPENDED);
    }
    if (const auto own = stacks.extract(process.instance)) *result.mutable_stacks() = std::move(own.mapped());
    // What a flush during the silence showed still holds after the process was killed.
    const bool killed_after_flush = result.state() == pb::ProcessSnapshot::DEAD && process.status.flushes_done() > 0 &&
                                    process.flush_asked_at > process.last_operation_at;
    const bool flushed = gpus.flushed.contains(process.instance) || killed_after_flush;
    process.data->AddToSnapshot(kMaxOperationsOfAJob / std::max(result.world_size(), 1U), flushed, result);
    if (gpus.busy.contains(process.instance)) result.mutable_device()->set_state(pb::GpuSnapshot::BUSY);
    result.mutable_device()->set_withheld(gpus.asked_to_flush.contains(process.instance) && !flushed);
  }
  health.AddToSnapshot(job, host);
  return snapshot;
}

int64_t StallThresholdNs(const NodeOptions& options, const JobState& job) {
  const int64_t usual_ns = std::max(kStepsInAStall * job.StepNs(), job.stall.longest_pause_ns * 3 / 2);
  return std::max(options.least_stall_ns, std::min(usual_ns, kLatestStallNs));
}

void ScheduleRecheck(HostTime now, StallState& stall) {
  stall.recheck_at = now + std::min(now - *stall.last_operation_at, kLongestRecheckNs);
}

// Returns true once for each crash of which there is no better evidence.
bool NoteNewCrash(JobState& job) {
  const bool crashed = !job.alive() && std::ranges::any_of(job.processes, [](const auto& each) {
    return each.second.ledger.operations > 0 && !each.second.status.exiting();
  });
  if (!crashed || std::exchange(job.stall.crash_seen, true) || PrefersEvidence(job)) return false;
  job.stall.stalled = false;
  return true;
}

void SetEvidence(pb::JobSnapshot snapshot, StallState& stall) {
  if (snapshot.ByteSizeLong() > kMaxEvidenceBytes) return;
  snapshot.mutable_hosts(0)->set_saved(true);
  stall.KeepEvidence(std::move(snapshot), absl::StrFormat("%016x", RandomId()));
}

}  // namespace

absl::StatusOr<pb::JobSnapshot> StallMonitor::Snapshot(const Caller& caller, const pb::JobSelector& selector) const {
  NDT_ASSIGN_OR_RETURN(const std::shared_ptr<Job> job, SelectJob(jobs_, caller, selector));
  const int64_t step_ns = LockedJob(*job)->StepNs();
  return SnapshotJob(jobs_, health_, *job, std::max(kLeastHangNs, 2 * step_ns));
}

std::vector<pb::JobSelector> StallMonitor::FindSilentJobs() const {
  std::vector<pb::JobSelector> silent;
  for (const auto& job : jobs_.List()) {
    const LockedJob locked(*job);
    StallState& stall = locked->stall;
    if (jobs_.shutting_down() || !stall.last_operation_at || !locked->alive()) continue;
    const HostTime due =
        std::max(*stall.last_operation_at + StallThresholdNs(jobs_.options(), *locked), stall.recheck_at);
    if (jobs_.now() < due + locked->BackoffNs()) continue;
    ScheduleRecheck(jobs_.now(), stall);
    silent.push_back(SelectorOf(job->id()));
  }
  return silent;
}

absl::Status StallMonitor::ApplyVerdict(const Caller& caller, const pb::PeerVerdict& verdict) const {
  NDT_ASSIGN_OR_RETURN(const std::shared_ptr<Job> job, SelectJob(jobs_, caller, verdict.job()));
  HostTime silent_since{};
  {
    const LockedJob locked(*job);
    StallState& stall = locked->stall;
    if (!stall.last_operation_at) {
      if (!verdict.stalled() || locked->processes.empty()) return absl::OkStatus();
      // The ranks on this host never came to an operation.
      stall.last_operation_at = locked->processes.begin()->second.last_operation_at;
    }
    silent_since = *stall.last_operation_at;
    ScheduleRecheck(jobs_.now(), stall);
    // The verdict may be older than the job's recovery. Once a watchdog kills ranks, the first evidence is the best.
    const bool keeps_evidence = PrefersEvidence(*locked);
    if (jobs_.now() - silent_since < kLeastHangNs || (stall.stalled && keeps_evidence)) return absl::OkStatus();
    stall.stalled = verdict.stalled();
    if (!keeps_evidence) stall.evidence.reset();
    if (!stall.stalled || keeps_evidence) return absl::OkStatus();
  }
  pb::JobSnapshot snapshot = SnapshotJob(jobs_, health_, *job, kLeastHangNs);
  const LockedJob locked(*job);
  if (locked->stall.last_operation_at == silent_since) SetEvidence(std::move(snapshot), locked->stall);
  return absl::OkStatus();
}

void StallMonitor::NoteCrashes() const {
  for (const auto& job : jobs_.List()) {
    if (!NoteNewCrash(*LockedJob(*job))) continue;
    pb::JobSnapshot snapshot = SnapshotJob(jobs_, health_, *job, kMaxTime);
    SetEvidence(std::move(snapshot), LockedJob(*job)->stall);
  }
}

void StallMonitor::SaveEvidence() {
  NoteCrashes();
  const NodeOptions& options = jobs_.options();
  std::map<std::string, std::shared_ptr<const pb::JobSnapshot>> kept;
  for (const auto& job : jobs_.List()) {
    const LockedJob locked(*job);
    StallState& stall = locked->stall;
    if (stall.evidence && absl::GetCurrentTimeNanos() - stall.evidence->hosts(0).wall_ns() > options.disk.age_ns) {
      stall.evidence.reset();
    }
    if (stall.evidence) kept[stall.evidence_name] = stall.evidence;
  }
  const std::filesystem::path folder = options.state_dir / kLedgersFolder;
  std::set<std::string> unwanted = std::exchange(saved_, {});
  for (const auto& [name, evidence] : kept) {
    const bool is_new = unwanted.erase(name) == 0;
    if (is_new && budget_.Exhausted(evidence->uid())) continue;
    saved_.insert(name);
    if (!is_new) continue;
    absl::Status status = MakeFolders(folder / name);
    if (status.ok()) status = WriteSnapshot(folder / name, *evidence);
    if (!status.ok()) options.log(absl::StrCat("a job's last ledgers are kept in memory only: ", status.message()));
  }
  std::error_code ignored;
  for (const std::string& name : unwanted) std::filesystem::remove_all(folder / name, ignored);
}

void StallMonitor::RestoreEvidence() {
  std::multimap<int64_t, std::pair<std::string, pb::JobSnapshot>> oldest_first;
  std::error_code error;
  for (std::filesystem::directory_iterator it(jobs_.options().state_dir / kLedgersFolder, error), end;
       !error && it != end; it.increment(error)) {
    const std::string name = it->path().filename();
    saved_.insert(name);  // SaveEvidence removes a folder that belongs to no job.
    absl::StatusOr<pb::JobSnapshot> snapshot = ReadSnapshot(it->path());
    if (!snapshot.ok() || snapshot->hosts_size() != 1 || snapshot->hosts(0).wall_ns() < 0) continue;
    const int64_t wall_ns = snapshot->hosts(0).wall_ns();
    oldest_first.emplace(wall_ns, std::pair(name, *std::move(snapshot)));
  }
  for (auto& [wall_ns, saved] : oldest_first) {
    auto& [name, snapshot] = saved;
    const std::shared_ptr<Job> job = jobs_.FindOrAdd({snapshot.uid(), snapshot.name(), snapshot.attempt()});
    LockedJob(*job)->stall.KeepEvidence(std::move(snapshot), name);
  }
}

void StallMonitor::SaveSnapshotInPart() const {
  for (const auto& job : jobs_.List()) {
    std::shared_ptr<PartFolder> folder;
    int64_t flush_after_ns = kMaxTime;
    bool silent = false;
    if (const LockedJob locked(*job); !locked->recordings.empty()) {
      folder = locked->recordings.back().folder;
      silent = locked->stall.last_operation_at && jobs_.now() - *locked->stall.last_operation_at >= kLeastHangNs;
      if (locked->stall.last_operation_at) flush_after_ns = StallThresholdNs(jobs_.options(), *locked);
    }
    if (!folder) continue;
    const pb::JobSnapshot snapshot = SnapshotJob(jobs_, health_, *job, flush_after_ns, /*with_stacks=*/silent);
    const absl::MutexLock writing(&folder->manifest_mutex);
    // A disk that refuses this refuses the manifest too, which is reported.
    if (!folder->discarded) WriteSnapshot(folder->path, snapshot).IgnoreError();
  }
}

}  // namespace ndtrace
