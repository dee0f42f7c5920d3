// Host's part in finding hangs: snapshots of the ledgers, silent jobs, and the evidence that outlasts a job.

#include <algorithm>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "base/status.h"
#include "daemon/analysis/hang/hang.h"
#include "daemon/server/host.h"
#include "daemon/store/kernel_kinds.h"
#include "daemon/store/snapshot_file.h"

namespace ndtrace {
namespace {

// Three plain flushes.
constexpr int64_t kGpuBusyNs = 1500 * kMillisecond;
constexpr int64_t kForcedFlushWaitNs = kSecond;
// Keeps the snapshot of a very large job to some 50 MB.
constexpr size_t kOperationsOfAJob = size_t{32} << 20;
constexpr size_t kMaxEvidenceBytes = size_t{8} << 20;

constexpr int64_t kStepsInAStall = 4;
// PyTorch's watchdog ends a job after 10 minutes.
constexpr int64_t kLatestStallNs = 240 * kSecond;
constexpr int64_t kLongestRecheckNs = 60 * kSecond;

using Processes = std::vector<std::shared_ptr<TracedProcess>>;

// How long ago an operation last arrived. Nothing if none ever has.
std::optional<int64_t> SilenceOf(const Job& job, int64_t now_ns) {
  return job.stall.operated_ns ? std::optional(now_ns - *job.stall.operated_ns) : std::nullopt;
}

pb::ProcessSnapshot::State SnapshotStateOf(const TracedProcess& process, int64_t now_ns) {
  switch (process.State(now_ns)) {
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

// What Host's lock guards.
pb::ProcessSnapshot DescribeLife(const TracedProcess& process, int64_t now_ns) {
  pb::ProcessSnapshot result;
  if (process.rank) result.set_rank(*process.rank);
  result.set_world_size(process.world_size);
  result.set_pid(process.pid);
  result.set_gpu(process.gpu);
  result.set_state(SnapshotStateOf(process, now_ns));
  result.set_silent_ns(now_ns - process.heard_ns);
  if (process.ended()) result.set_gone_ns(process.closed_ns >= process.heard_ns ? now_ns - process.closed_ns : 0);
  result.set_quiet_ns(now_ns - process.operated_ns);
  result.set_step_ns(process.pace.step_ns);
  result.set_lost_operations(process.status.ledger_lost());
  return result;
}

// `flushed`: the process has just given up all its records.
void DescribeGpu(const Intake& intake, bool flushed, bool busy, pb::ProcessSnapshot& result) {
  pb::GpuSnapshot& gpu = *result.mutable_device();
  if (busy) return gpu.set_state(pb::GpuSnapshot::BUSY);
  if (!flushed || !intake.gpu.finished_ns()) return;
  const std::optional<Activity> earliest = intake.gpu.Earliest(intake.ledger.total());
  if (!earliest) return gpu.set_state(pb::GpuSnapshot::IDLE);
  gpu.set_kernel(intake.definitions.name(earliest->name));
  const bool communicates =
      KindOfKernel(gpu.kernel(), CommunicationNames::FromEnvironment()) == KernelKind::kCommunication;
  gpu.set_state(communicates ? pb::GpuSnapshot::COMMUNICATING : pb::GpuSnapshot::STUCK);
  const std::optional<size_t> after = intake.ledger.CountAfter(earliest->correlation);
  if (after && *after < result.ledger().history_size()) gpu.set_operation(result.ledger().history_size() - *after - 1);
}

// Whether the evidence says more than the processes do now.
bool PrefersEvidence(const Job& job) {
  if (!job.stall.evidence) return false;
  const auto any = [&](auto holds) {
    return std::ranges::any_of(job.processes, [&](const auto& each) { return holds(*each.second); });
  };
  return !any([](const TracedProcess& process) { return process.operations > 0; }) ||
         (job.stall.stalled && any([](const TracedProcess& each) { return each.operations > 0 && each.ended(); }));
}

bool HasCrashed(const Job& job) {
  return !job.alive() && std::ranges::any_of(job.processes, [](const auto& each) {
    return each.second->operations > 0 && !each.second->status.exiting();
  });
}

}  // namespace

std::set<uint64_t> Host::ForceFlush(Lock& lock, Job& job, const std::set<uint64_t>& instances) {
  for (const uint64_t instance : instances) {
    TracedProcess& process = *job.processes.at(instance);
    process.forced_flushes = process.status.flushes_done() + 1;
  }
  std::set<uint64_t> flushed;
  const int64_t deadline_ns = now() + kForcedFlushWaitNs;
  Await(lock, job, [&] {
    for (const auto& [instance, process] : job.processes) {
      if (instances.contains(instance) && process->status.flushes_done() >= process->forced_flushes) {
        flushed.insert(instance);
      }
    }
    return flushed.size() == instances.size() || now() >= deadline_ns;
  });
  return flushed;
}

pb::HostSnapshot Host::TakeSnapshot(Lock& lock, Job& job, int64_t force_after_ns) {
  const auto recorded = [&](const TracedProcess& process) {
    return job.running() && process.State(now()) == pb::PROCESS_RECORDING && process.finished_ns;
  };
  const auto works = [&](const TracedProcess& process) {
    return recorded(process) && now() - *process.finished_ns < kGpuBusyNs;
  };
  // A forced flush costs the recording the times of whatever is running, so it is kept for GPUs that stand still.
  std::set<uint64_t> busy, still;
  const std::shared_ptr<Recording> running = job.running();
  const bool silent = running && now() - running->head.begin_ns() >= kGpuBusyNs &&
                      SilenceOf(job, now()).value_or(kLeastHangNs) >= force_after_ns;
  for (const auto& [instance, process] : job.processes) {
    if (works(*process)) {
      busy.insert(instance);
    } else if (silent && process->State(now()) == pb::PROCESS_RECORDING) {
      still.insert(instance);
    }
  }
  const std::set<uint64_t> flushed = ForceFlush(lock, job, still);

  pb::HostSnapshot snapshot;
  snapshot.set_host(options_.name);
  snapshot.set_wall_ns(absl::GetCurrentTimeNanos());
  Processes processes;
  std::vector<uint64_t> start_ticks;
  for (const auto& [instance, process] : job.processes) {
    if (process->is_launcher()) continue;
    processes.push_back(process);
    start_ticks.push_back(process->start_ticks);
    *snapshot.add_processes() = DescribeLife(*process, now());
  }
  lock.unlock();
  for (size_t i = 0; i < processes.size(); ++i) {
    pb::ProcessSnapshot& result = *snapshot.mutable_processes(i);
    const bool lives = result.state() == pb::ProcessSnapshot::RUNNING || result.state() == pb::ProcessSnapshot::SILENT;
    if (lives && start_ticks[i] != 0 && options_.is_suspended(result.pid())) {
      result.set_state(pb::ProcessSnapshot::SUSPENDED);
    }
    const Intake& intake = processes[i]->intake;
    const Lock reading(processes[i]->intake.mutex);
    for (const auto& [id, communicator] : intake.definitions.communicators()) {
      *result.add_communicators() = communicator;
      result.mutable_communicators()->rbegin()->clear_members();
    }
    *result.mutable_ledger() = intake.ledger.Snapshot(kOperationsOfAJob / std::max(result.world_size(), 1U));
    const uint64_t instance = processes[i]->instance;
    DescribeGpu(intake, flushed.contains(instance), busy.contains(instance), result);
    result.mutable_device()->set_withheld(still.contains(instance) && !flushed.contains(instance));
  }
  lock.lock();
  return snapshot;
}

pb::JobSnapshot Host::SnapshotOf(Lock& lock, Job& job, int64_t force_after_ns) {
  if (PrefersEvidence(job)) return *job.stall.evidence;
  pb::JobSnapshot snapshot;
  snapshot.set_name(job.name);
  snapshot.set_uid(job.uid);
  snapshot.set_attempt(job.attempt);
  *snapshot.add_hosts() = TakeSnapshot(lock, job, force_after_ns);
  return snapshot;
}

absl::StatusOr<pb::JobSnapshot> Host::SnapshotLedgers(const Caller& caller, const pb::JobSelector& selector) {
  Lock lock(mutex_);
  NDT_ASSIGN_OR_RETURN(const std::shared_ptr<Job> job, Select(caller, selector, Purpose::kInspect));
  return SnapshotOf(lock, *job, std::max(kLeastHangNs, 2 * job->StepNs()));
}

int64_t Host::StallThresholdNs(const Job& job) const {
  const int64_t usual_ns = std::max(kStepsInAStall * job.StepNs(), job.stall.longest_pause_ns * 3 / 2);
  return std::max(options_.least_stall_ns, std::min(usual_ns, kLatestStallNs));
}

std::vector<pb::JobSelector> Host::FindSilentJobs() {
  std::vector<pb::JobSelector> silent;
  const Lock lock(mutex_);
  for (const auto& job : jobs_) {
    const std::optional<int64_t> silence_ns = SilenceOf(*job, now());
    if (interrupted_ || !silence_ns || !job->alive()) continue;
    const int64_t due_ns = std::max(*job->stall.operated_ns + StallThresholdNs(*job), job->stall.recheck_ns);
    if (now() < due_ns + job->TurnNs()) continue;
    job->stall.recheck_ns = now() + std::min(*silence_ns, kLongestRecheckNs);
    pb::JobSelector& selector = silent.emplace_back();
    selector.set_name(job->name);
    selector.set_uid(job->uid);
  }
  return silent;
}

absl::Status Host::TakeVerdict(const Caller& caller, const pb::PeerVerdict& verdict) {
  Lock lock(mutex_);
  NDT_ASSIGN_OR_RETURN(const std::shared_ptr<Job> job, Select(caller, verdict.job(), Purpose::kInspect));
  JobStall& stall = job->stall;
  if (!stall.operated_ns) {
    if (!verdict.stalled() || job->processes.empty()) return absl::OkStatus();
    stall.operated_ns = job->processes.begin()->second->operated_ns;  // Its ranks here never came to an operation.
  }
  const int64_t operated_ns = *stall.operated_ns;
  stall.recheck_ns = now() + std::min(now() - operated_ns, kLongestRecheckNs);
  // The verdict may be older than the job's recovery. Once a watchdog has begun, the first evidence is the best.
  if (now() - operated_ns < kLeastHangNs || (stall.stalled && PrefersEvidence(*job))) return absl::OkStatus();
  const bool restored = PrefersEvidence(*job);
  stall.stalled = verdict.stalled();
  if (!restored) stall.evidence.reset();
  if (!stall.stalled || restored) return absl::OkStatus();
  pb::JobSnapshot snapshot = SnapshotOf(lock, *job, kLeastHangNs);
  if (stall.operated_ns == operated_ns) KeepEvidence(*job, std::move(snapshot));
  return absl::OkStatus();
}

void Host::KeepEvidence(Job& job, pb::JobSnapshot snapshot) {
  if (snapshot.ByteSizeLong() > kMaxEvidenceBytes) return;
  snapshot.mutable_hosts(0)->set_saved(true);
  job.stall.evidence = std::make_shared<const pb::JobSnapshot>(std::move(snapshot));
  job.stall.evidence_name = absl::StrFormat("%016x", RandomId());
}

void Host::SaveEvidence() {
  Lock lock(mutex_);
  std::map<std::string, std::shared_ptr<const pb::JobSnapshot>> wanted;
  for (const auto& job : std::vector(jobs_)) {
    JobStall& stall = job->stall;
    if (HasCrashed(*job) && !std::exchange(stall.crash_seen, true) && !PrefersEvidence(*job)) {
      stall.stalled = false;
      KeepEvidence(*job, SnapshotOf(lock, *job, kMaxTime));
    }
    if (stall.evidence && absl::GetCurrentTimeNanos() - stall.evidence->hosts(0).wall_ns() > options_.disk.age_ns) {
      stall.evidence.reset();
    }
    if (stall.evidence && (saved_evidence_.contains(stall.evidence_name) || !disk_.Exhausted(job->uid))) {
      wanted[stall.evidence_name] = stall.evidence;
    }
  }
  std::set<std::string> saved = std::exchange(saved_evidence_, {});
  for (const auto& [name, evidence] : wanted) saved_evidence_.insert(name);
  lock.unlock();
  const std::filesystem::path folder = options_.state_dir / kLedgersFolder;
  for (const auto& [name, evidence] : wanted) {
    if (saved.erase(name) > 0) continue;
    absl::Status status = MakeFolders(folder / name);
    if (status.ok()) status = WriteSnapshot(folder / name, *evidence);
    if (!status.ok()) options_.log(absl::StrCat("a job's last ledgers are kept in memory only: ", status.message()));
  }
  std::error_code ignored;
  for (const std::string& name : saved) std::filesystem::remove_all(folder / name, ignored);
}

void Host::RestoreEvidence() {
  std::error_code error;
  for (std::filesystem::directory_iterator it(options_.state_dir / kLedgersFolder, error), end; !error && it != end;
       it.increment(error)) {
    const std::string name = it->path().filename();
    saved_evidence_.insert(name);  // What no job takes up is removed.
    absl::StatusOr<pb::JobSnapshot> snapshot = ReadSnapshot(it->path());
    if (!snapshot.ok() || snapshot->hosts_size() != 1 || snapshot->hosts(0).wall_ns() < 0) continue;
    Job& job = *RestoredJob(snapshot->uid(), snapshot->name(), snapshot->attempt());
    job.stall.evidence = std::make_shared<const pb::JobSnapshot>(*std::move(snapshot));
    job.stall.evidence_name = name;
  }
}

void Host::SaveOwnSnapshot() {
  Lock lock(mutex_);
  if (jobs_.empty() || jobs_.front()->recordings.empty()) return;
  const std::shared_ptr<Job> job = jobs_.front();
  const std::shared_ptr<Recording> recording = job->recordings.back();
  const pb::JobSnapshot snapshot = SnapshotOf(lock, *job, job->stall.operated_ns ? StallThresholdNs(*job) : kMaxTime);
  lock.unlock();
  const Lock writing(recording->manifest_mutex);
  // A disk that refuses this refuses the manifest too, which is reported.
  if (!recording->discarded) WriteSnapshot(recording->part, snapshot).IgnoreError();
}

}  // namespace ndtrace
