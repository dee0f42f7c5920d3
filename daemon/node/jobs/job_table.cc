#include "daemon/node/jobs/job_table.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/limits.h"
#include "base/status.h"
#include "base/text.h"

namespace ndtrace {
namespace {

constexpr size_t kMaxJobNameBytes = 1024;
constexpr size_t kMaxLocalRankBytes = 16;

std::string LocalRankOf(const pb::Process& hello) {
  const auto found = std::ranges::find(hello.settings(), "LOCAL_RANK", &pb::Setting::name);
  return found != hello.settings().end() ? found->value().substr(0, kMaxLocalRankBytes) : "";
}

// Whether the job has had a worker in this one's place. At each restart, torchrun may give a node other ranks.
bool HasPredecessorOf(const JobState& job, const pb::Process& hello) {
  const std::string local_rank = LocalRankOf(hello);
  return std::ranges::any_of(job.processes, [&](const auto& each) {
    const TracedProcess& process = each.second;
    return !process.is_launcher() &&
           (process.launcher_rank == RankOf(hello) || (!local_rank.empty() && process.local_rank == local_rank));
  });
}

// The launcher outlives its restarts.
bool HasLiveWorker(const JobState& job) {
  return std::ranges::any_of(job.processes,
                             [](const auto& each) { return !each.second.ended() && !each.second.is_launcher(); });
}

bool IsOver(const JobState& job) { return !job.alive() && !job.is_recording(); }

// Forgets the job's processes and evidence if it is over. Evidence saves it unless `even_with_evidence`.
bool ForgetIfOver(Job& job, bool even_with_evidence) {
  const LockedJob locked(job);
  if (!IsOver(*locked) || (locked->stall.evidence && !even_with_evidence)) return false;
  locked->processes.clear();
  locked->stall.evidence.reset();
  return true;
}

// What one user's ended jobs keep, counted from the newest. Each kind has its own count, so that no number of healthy
// or crashing jobs displaces the evidence of a stall.
struct KeptOfEndedJobs {
  struct Evidence {
    size_t count = 0;
    size_t bytes = 0;
  };
  size_t ledgers = 0;
  Evidence of_stalls, of_crashes;

  void Trim(const NodeOptions& options, JobState& job) {
    if (++ledgers > options.max_ended_ledgers) job.processes.clear();
    if (!job.stall.evidence) return;
    Evidence& kept = job.stall.HasEvidenceOfStall() ? of_stalls : of_crashes;
    if (kept.count++ >= options.max_ended_ledgers || kept.bytes > options.max_memory_bytes / 8)
      job.stall.evidence.reset();
    kept.bytes += job.stall.evidence_bytes;
  }
};

}  // namespace

std::string JobNameOf(const pb::Process& process) { return process.job().substr(0, kMaxJobNameBytes); }

JobList JobTable::List() const {
  const absl::MutexLock lock(&mutex_);
  return jobs_;
}

std::shared_ptr<Job> JobTable::FindOrAdd(const JobId& id) {
  const absl::MutexLock lock(&mutex_);
  for (const auto& job : jobs_) {
    if (job->id().uid == id.uid && job->id().name == id.name && job->id().attempt == id.attempt) return job;
  }
  return jobs_.emplace_back(std::make_shared<Job>(id, 0, options_.single_recording));
}

absl::StatusOr<JobTable::Attached> JobTable::Attach(uid_t uid, pid_t pid, const pb::Process& hello) {
  const uint64_t start_ticks = options_.start_ticks(pid);
  std::vector<pid_t> ancestors = ProcessAncestors(pid);
  DetectRestart(uid, hello);

  const absl::MutexLock lock(&mutex_);
  const auto known = std::ranges::find_if(
      jobs_, [&](const auto& job) { return LockedJob(*job)->processes.contains(hello.instance()); });
  Attached attached{known != jobs_.end() ? *known : nullptr, ++streams_};
  if (!attached.job) {
    NDT_RETURN_IF_ERROR(MakeRoom(uid, 1));
    // After exec the pid lives on, but the instance that had it is gone.
    ForEachProcess(uid, [&](Job& /*job*/, TracedProcess& other) {
      if (other.pid != pid || other.stream != 0 || other.start_ticks != start_ticks) return;
      other.start_ticks = 0;
      other.dead = true;
    });
    NDT_ASSIGN_OR_RETURN(attached.job, JobFor(uid, hello));
  }
  {
    const LockedJob job(*attached.job);
    const TracedProcess added{.instance = hello.instance(), .uid = uid, .last_operation_at = now()};
    TracedProcess& process = job->processes.try_emplace(hello.instance(), added).first->second;
    if (process.uid != uid && !options_.single_recording) {
      return absl::PermissionDeniedError("that instance id belongs to another user's process");
    }
    process.launcher_rank = RankOf(hello);
    process.launcher_world_size = std::clamp(hello.world_size(), 0, kMaxRanks);
    for (const pb::Setting& setting : hello.settings()) {
      if (setting.name() == "SLURM_JOB_NODELIST") process.scheduler_hosts = setting.value().substr(0, kMaxNameBytes);
    }
    process.pid = pid;
    process.start_ticks = start_ticks;
    process.ancestors = std::move(ancestors);
    process.local_rank = LocalRankOf(hello);
    process.to_host_ns = options_.time_namespace_offset_ns - hello.time_namespace_offset_ns();
    process.stream = attached.stream;
    process.last_batch_at = now();
    process.dead = false;
    job->UpdateRanks();
  }
  MarkLaunchers(*attached.job, hello.instance());
  return attached;
}

// A launcher may restart a job sooner than the periodic check notices that its processes have died.
void JobTable::DetectRestart(uid_t uid, const pb::Process& hello) const {
  const std::string name = JobNameOf(hello);
  const auto may_restart = [&](const JobState& job) {
    return HasPredecessorOf(job, hello) && !job.processes.contains(hello.instance());
  };
  for (const auto& job : List()) {
    if (job->id().uid != uid || job->id().name != name) continue;
    if (may_restart(*LockedJob(*job))) DetectDeaths(*job);
  }
}

absl::StatusOr<std::shared_ptr<Job>> JobTable::JobFor(uid_t uid, const pb::Process& hello) {
  if (options_.single_recording && !jobs_.empty()) return jobs_.front();
  JobId id{uid, JobNameOf(hello), hello.attempt()};
  std::shared_ptr<Job> latest;
  size_t count = 0;
  for (const auto& job : jobs_) {
    count += job->id().uid == uid;
    if (job->id().uid != uid || job->id().name != id.name) continue;
    id.attempt = std::max(id.attempt, job->id().attempt + 1);
    if (LockedJob(*job)->restart_count == hello.attempt()) latest = job;
  }
  if (latest) {
    // A new attempt begins when a rank comes again after all have ended. torchrun's count stays as it is on a node
    // whose workers it restarts because of another's.
    const LockedJob job(*latest);
    if (!job->processes.empty() && (HasLiveWorker(*job) || !HasPredecessorOf(*job, hello))) return latest;
  }
  if (count >= options_.max_jobs) {
    const auto forget_oldest = [&](bool even_with_evidence) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
      return std::ranges::find_if(
          jobs_, [&](const auto& job) { return job->id().uid == uid && ForgetIfOver(*job, even_with_evidence); });
    };
    auto oldest = forget_oldest(false);
    if (oldest == jobs_.end()) oldest = forget_oldest(true);
    if (oldest == jobs_.end()) {
      return absl::ResourceExhaustedError(absl::StrCat("this user has ", count, " jobs, which is the limit"));
    }
    evicted_.push_back(*oldest);
    jobs_.erase(oldest);
  }
  return jobs_.emplace_back(std::make_shared<Job>(id, hello.attempt(), options_.single_recording));
}

void JobTable::MoveToNamedJob(const pb::Process& hello, Attached& attached) {
  const uid_t uid = attached.job->id().uid;
  DetectRestart(uid, hello);
  const auto may_move = [&](JobState& job) {
    const TracedProcess* process = job.FindProcess(hello.instance());
    return process != nullptr && process->stream == attached.stream &&
           !(job.is_recording() && job.running()->processes.contains(hello.instance()));
  };
  const absl::MutexLock lock(&mutex_);
  if (!may_move(*LockedJob(*attached.job))) return;
  const absl::StatusOr<std::shared_ptr<Job>> named = JobFor(uid, hello);
  if (!named.ok()) return;
  std::map<uint64_t, TracedProcess>::node_type process;
  if (const LockedJob job(*attached.job); may_move(*job)) process = job->processes.extract(hello.instance());
  if (process.empty()) return;  // A recording began meanwhile.
  attached.job = *named;
  LockedJob(**named)->processes.insert(std::move(process));
}

void JobTable::ForEachProcess(uid_t uid, const std::function<void(Job&, TracedProcess&)>& visit) {
  for (const auto& job : jobs_) {
    if (job->id().uid != uid && !options_.single_recording) continue;
    const LockedJob locked(*job);
    for (auto& [instance, process] : locked->processes) {
      if (process.uid == uid) visit(*job, process);
    }
  }
}

absl::Status JobTable::EnforceMemoryLimit(uid_t uid) {
  const absl::MutexLock lock(&mutex_);
  return MakeRoom(uid, 0);
}

absl::Status JobTable::MakeRoom(uid_t uid, size_t new_processes) {
  struct Ended {
    Job* job;
    uint64_t instance;
    HostTime last_batch_at;
    size_t bytes;
  };
  size_t count = new_processes, bytes = 0;
  std::vector<Ended> ended;
  ForEachProcess(uid, [&](Job& job, const TracedProcess& process) {
    ++count;
    const size_t own_bytes = sizeof process + process.scheduler_hosts.size() + process.ledger.memory_bytes;
    bytes += own_bytes;
    if (process.ended()) ended.push_back({&job, process.instance, process.last_batch_at, own_bytes});
  });
  const auto fits = [&] { return count <= options_.max_processes && bytes <= options_.max_memory_bytes; };
  if (!fits()) std::ranges::sort(ended, std::greater(), &Ended::last_batch_at);
  for (; !fits() && !ended.empty(); ended.pop_back()) {
    const Ended& oldest = ended.back();
    const LockedJob job(*oldest.job);
    if (!job->processes.at(oldest.instance).ended()) continue;  // It was presumed dead, and has just sent a batch.
    job->EndRecordingIfDue(now());
    job->processes.erase(oldest.instance);
    --count;
    bytes -= oldest.bytes;
  }
  if (fits()) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      count > options_.max_processes
          ? absl::StrCat("this user has ", options_.max_processes, " traced processes, which is the limit")
          : absl::StrCat("this user's processes have defined names and operations of over ",
                         FormatBytes(options_.max_memory_bytes), ", which is the limit"));
}

void JobTable::UpdateLaunchers(Job& job, uint64_t instance) {
  const absl::MutexLock lock(&mutex_);
  MarkLaunchers(job, instance);
}

void JobTable::MarkLaunchers(Job& job, uint64_t instance) {
  if (!LockedJob(job)->processes.contains(instance)) return;
  TracedProcess copy = LockedJob(job)->processes.at(instance);
  ForEachProcess(copy.uid, [&](Job& /*job*/, TracedProcess& other) {
    other.has_workers |= other.Launched(copy);
    copy.has_workers |= copy.Launched(other);
  });
  LockedJob(job)->processes.at(instance).has_workers |= copy.has_workers;
}

void JobTable::DetectDeaths(Job& job) const {
  std::vector<std::pair<uint64_t, pid_t>> silent;
  {
    const LockedJob locked(job);
    for (const auto& [instance, process] : locked->processes) {
      if (process.MayHaveDied(now())) silent.emplace_back(instance, process.pid);
    }
  }
  for (const auto& [instance, pid] : silent) {
    const uint64_t start_ticks = options_.start_ticks(pid);
    const bool suspended = start_ticks != 0 && options_.is_suspended(pid);
    std::shared_ptr<ProcessData> of_dead;
    if (const LockedJob locked(job); TracedProcess* process = locked->FindProcess(instance)) {
      if (process->pid == pid) process->MarkIfDead(start_ticks, now());
      process->suspended |= suspended && process->start_ticks == start_ticks;
      if (process->dead) of_dead = process->data;
    }
    if (of_dead) of_dead->CloseSegmentIfIdle();
  }
}

void JobTable::ForgetOldJobs() {
  const absl::MutexLock lock(&mutex_);
  std::map<uid_t, KeptOfEndedJobs> kept;
  for (size_t i = jobs_.size(); i-- > 0;) {
    const std::shared_ptr<Job> job = jobs_[i];
    const LockedJob locked(*job);
    if (IsOver(*locked)) kept[job->id().uid].Trim(options_, *locked);
    if (locked->processes.empty() && locked->recordings.empty() && !locked->stall.evidence) {
      jobs_.erase(jobs_.begin() + i);
    }
  }
}

JobList JobTable::TakeEvicted() {
  const absl::MutexLock lock(&mutex_);
  return std::exchange(evicted_, {});
}

void JobTable::BeginShutdown() {
  shutting_down_ = true;
  for (const auto& job : List()) job->NotifyChange();
}

bool JobTable::Await(const LockedJob& job, const std::function<bool()>& done) const {
  for (; !shutting_down_; job.WaitForChange(absl::Milliseconds(50))) {
    job->EndRecordingIfDue(now());
    if (done()) return true;
  }
  return false;
}

}  // namespace ndtrace
