// Host's side towards agents. Nothing in a batch is trusted.

#include <algorithm>
#include <cstdlib>

#include "absl/strings/str_cat.h"
#include "base/limits.h"
#include "base/status.h"
#include "daemon/server/host.h"
#include "daemon/store/capture.h"

namespace ndtrace {

// What became of a batch, and what the process has defined by now.
struct Host::Stored {
  std::optional<int> rank;
  std::string gpu;
  uint64_t operations = 0;
  uint64_t operation_bytes = 0;
  bool ledger_from_start = false;
  bool communicates = false;
  Pace pace;
  std::optional<int64_t> finished_ns;
  size_t held_bytes = 0;
  int64_t written_bytes = 0;
  RecordCounts lost{};
  absl::Status problem;
};

namespace {

constexpr size_t kMaxJobNameBytes = 1024;
constexpr size_t kMaxProblemBytes = 1024;
constexpr int64_t kTallyDelayNs = kSecond;

std::string JobNameOf(const pb::Process& process) { return process.job().substr(0, kMaxJobNameBytes); }

std::optional<int> RankOf(const pb::Process& process) {
  return process.has_rank() ? std::optional<int>(process.rank()) : std::nullopt;
}

// The GPUs of its communicators. Without any, a lone device is the only one that it can be using.
std::string GpusOf(const Definitions& definitions) {
  std::string gpus;
  for (const auto& device : definitions.devices()) {
    const auto& communicators = definitions.communicators();
    const bool used = definitions.devices().size() == 1 ||
                      std::any_of(communicators.begin(), communicators.end(), [&](const auto& each) {
                        return each.second.has_device() && each.second.device() == device.first;
                      });
    if (used) absl::StrAppend(&gpus, gpus.empty() ? "" : ",", device.second.uuid());
  }
  return gpus;
}

bool HasDefinitions(const pb::Meta& meta) {
  return meta.has_process() || !meta.names().empty() || !meta.communicators().empty() || !meta.devices().empty() ||
         !meta.threads().empty();
}

// The recording that a process means by `id`, if it takes part in one such.
std::shared_ptr<Recording> RecordingNamed(const Job& job, uint64_t instance, uint64_t id) {
  for (auto it = job.recordings.rbegin(); id != 0 && it != job.recordings.rend(); ++it) {
    const auto member = (*it)->members.find(instance);
    if (member == (*it)->members.end()) continue;
    if (id == (member->second.entry.self_started() ? kSelfStarted : (*it)->id)) return *it;
  }
  return nullptr;
}

std::string LossCause(const absl::Status& status) {
  if (absl::IsDataLoss(status)) return "malformed";
  if (absl::IsOutOfRange(status)) return "disk_quota";
  return absl::IsResourceExhausted(status) ? "disk_full" : "disk_error";
}

}  // namespace

absl::StatusOr<std::optional<pb::Directive>> Host::Receive(AgentStream& stream, const pb::Batch& batch) {
  Lock lock(mutex_);
  if (!stream.process) NDT_RETURN_IF_ERROR(Attach(stream, batch.records().meta().process()));
  TracedProcess& process = *stream.process;
  const std::shared_ptr<Job> job = process.job.lock();
  if (process.stream != stream.number || !job || !job->processes.contains(process.instance)) {
    return absl::AbortedError("this stream has been replaced");
  }
  process.heard_ns = now();
  process.dead = false;
  if (HasDefinitions(batch.records().meta())) {
    if (absl::Status room = MakeRoom(process.uid, 0); !room.ok()) {
      process.refusal = absl::StrCat("the daemon refused its data: ", room.message());
      return room;
    }
    if (!job->processes.contains(process.instance)) return absl::AbortedError("this process has said that it exits");
  }
  Adopt(*job, process, batch);
  const std::shared_ptr<Recording> running = job->running();
  if (running && running->Wanted(now()) && !running->members.contains(process.instance)) {
    running->Enrol(process);
    running->SaveBy(now());
  }
  std::shared_ptr<Recording> target = RecordingNamed(*job, process.instance, batch.recording());
  if (target && target->members[process.instance].entry.finished()) target = nullptr;
  const bool has_room = !disk_.Exhausted(job->uid);
  lock.unlock();

  const absl::StatusOr<Stored> stored = Store(process, batch, target.get(), has_room);

  lock.lock();
  if (!stored.ok()) {
    process.refusal = absl::StrCat("the daemon refused its data: ", stored.status().message());
    return stored.status();
  }
  Account(*job, process, batch, target.get(), *stored);
  pb::Directive directive = DirectiveFor(*job, process);
  lock.unlock();
  if (running) changed_.notify_all();
  std::string serialised = directive.SerializeAsString();
  if (stream.directive == serialised) return std::nullopt;
  stream.directive = std::move(serialised);
  return directive;
}

void Host::Close(AgentStream& stream) {
  const Lock lock(mutex_);
  if (stream.process && stream.process->stream == stream.number) {
    stream.process->stream = 0;
    stream.process->closed_ns = now();
  }
  changed_.notify_all();
}

absl::Status Host::Attach(AgentStream& stream, const pb::Process& hello) {
  if (hello.instance() == 0) return absl::InvalidArgumentError("a stream's first batch must describe the process");
  if (hello.time_namespace_offset_ns() < -kMaxTime || hello.time_namespace_offset_ns() > kMaxTime) {
    return absl::InvalidArgumentError("the time namespace's offset is out of range");
  }
  if (hello.rank() < 0 || hello.rank() >= kMaxRanks) {
    return absl::InvalidArgumentError(absl::StrCat("the rank is negative or past the limit of ", kMaxRanks, " ranks"));
  }
  const uint64_t start_ticks = options_.start_ticks(stream.pid);
  std::shared_ptr<TracedProcess> process;
  if (const auto known = processes_.find(hello.instance()); known != processes_.end()) {
    process = known->second;
    if (process->uid != stream.uid && !options_.single_recording) {
      return absl::PermissionDeniedError("that instance id belongs to another user's process");
    }
  } else {
    NDT_RETURN_IF_ERROR(MakeRoom(stream.uid, 1));
    // After exec the pid lives on, and no longer vouches for the instance that had it.
    for (const auto& [instance, other] : processes_) {
      if (other->pid == stream.pid && other->uid == stream.uid && other->stream == 0 &&
          other->start_ticks == start_ticks) {
        other->start_ticks = 0;
        other->dead = true;
      }
    }
    NDT_ASSIGN_OR_RETURN(const std::shared_ptr<Job> job, JobFor(stream.uid, hello));
    process = std::make_shared<TracedProcess>();
    process->instance = hello.instance();
    process->uid = stream.uid;
    process->job = job;
    process->rank = RankOf(hello);
    process->operated_ns = now();
    processes_[process->instance] = job->processes[process->instance] = process;
  }
  process->world_size = std::clamp(hello.world_size(), 0, kMaxRanks);
  for (const pb::Setting& setting : hello.settings()) {
    if (setting.name() == "SLURM_JOB_NODELIST") process->scheduler_hosts = setting.value().substr(0, kMaxNameBytes);
  }
  process->pid = stream.pid;
  process->start_ticks = start_ticks;
  process->ancestors = ProcessAncestors(stream.pid);
  process->has_local_rank = std::ranges::count(hello.settings(), "LOCAL_RANK", &pb::Setting::name) > 0;
  MarkLaunchers(*process);
  process->to_host_ns = options_.time_namespace_offset_ns - hello.time_namespace_offset_ns();
  process->stream = stream.number = ++streams_;
  stream.process = std::move(process);
  return absl::OkStatus();
}

void Host::MarkLaunchers(TracedProcess& process) {
  for (const auto& [instance, other] : processes_) {
    other->has_workers |= other->Launched(process);
    process.has_workers |= process.Launched(*other);
  }
}

absl::StatusOr<std::shared_ptr<Job>> Host::JobFor(uid_t uid, const pb::Process& hello) {
  if (options_.single_recording && !jobs_.empty()) return jobs_.front();
  const std::string name = JobNameOf(hello);
  uint32_t attempt = hello.attempt();
  std::shared_ptr<Job> latest;
  std::shared_ptr<Job> oldest_ended;
  size_t count = 0;
  for (const auto& job : jobs_) {
    if (job->uid != uid) continue;
    ++count;
    if (!oldest_ended && !job->alive() && !job->running()) oldest_ended = job;
    if (job->name != name) continue;
    attempt = std::max(attempt, job->attempt + 1);
    if (job->restart_count == hello.attempt()) latest = job;
  }
  if (latest && !latest->processes.empty()) {
    const bool seen = std::any_of(latest->processes.begin(), latest->processes.end(),
                                  [&](const auto& each) { return each.second->rank == RankOf(hello); });
    if (!seen) return latest;
    // A launcher may restart the job sooner than Tick notices its death.
    for (const auto& [instance, process] : latest->processes) {
      if (!process->ended()) CheckLife(*process, options_.start_ticks(process->pid));
      if (!process->ended()) return latest;
    }
  }
  if (count >= options_.max_jobs) {
    if (!oldest_ended) {
      return absl::ResourceExhaustedError(absl::StrCat("this user has ", count, " jobs, which is the limit"));
    }
    Forget(*oldest_ended);
    for (const auto& recording : oldest_ended->recordings) forgotten_.push_back({oldest_ended, recording});
    std::erase(jobs_, oldest_ended);
  }
  return jobs_.emplace_back(
      std::make_shared<Job>(Job{.uid = uid, .name = name, .attempt = attempt, .restart_count = hello.attempt()}));
}

void Host::Adopt(Job& job, TracedProcess& process, const pb::Batch& batch) {
  const pb::AgentStatus& status = batch.status();
  const bool began = batch.recording() == kSelfStarted ||
                     (status.recording() == kSelfStarted &&
                      (status.state() != pb::AGENT_STOPPED || status.exiting() || !status.problem().empty()));
  const pb::Level level = status.level() == pb::LEVEL_FULL ? pb::LEVEL_FULL : pb::LEVEL_KERNELS;
  if (options_.single_recording && job.recordings.empty()) {
    Open(job, {RandomId(), now()}, level, options_.self_started_length);
  }
  if (!began || std::exchange(process.adopted, true)) return;

  std::shared_ptr<Recording> recording = job.recordings.empty() ? nullptr : job.recordings.back();
  if (recording && recording->ran_out && !recording->stop_asked) {
    // The job's first processes had come and gone before this one began.
    recording->ran_out = false;
    recording->head.set_end_ns(0);
  }
  if (!recording || (recording->ended() && !options_.single_recording)) {
    recording = Open(job, {RandomId(), now()}, level, options_.self_started_length);
  }
  if (options_.single_recording && !recording->Wanted(now()) && !recording->members.contains(process.instance)) return;
  Member& member = recording->Enrol(process);
  if (!member.answered) member.entry.set_self_started(true);
  recording->SaveBy(now());
}

absl::StatusOr<Host::Stored> Host::Store(TracedProcess& process, const pb::Batch& batch, Recording* target,
                                         bool has_room) {
  Intake& intake = process.intake;
  const Lock lock(intake.mutex);
  const pb::Records& records = batch.records();
  const pb::Meta& meta = records.meta();
  if (meta.has_process() && meta.process().instance() != process.instance) {
    return absl::InvalidArgumentError("a process cannot change its instance id");
  }
  if (absl::Status status = intake.definitions.Merge(meta); !status.ok()) {
    if (intake.spool) intake.spool->CloseSegment();
    return status;
  }

  Stored stored;
  const RecordCounts counts = CountRecords(records);
  // An agent may send a batch again if its connection broke.
  const bool repeated = counts != RecordCounts{} && batch.sequence() <= intake.sequence;
  if (meta.begin_ns() != 0 && !repeated) intake.ledger.steps().Mark();
  if (counts != RecordCounts{} && !repeated) {
    intake.sequence = batch.sequence();
    // The spool finds and counts the same fault.
    intake.ledger.Add(records.ledger().operations()).IgnoreError();
  }
  if (target != nullptr && !target->discarded && !repeated) {
    if (!intake.spool || intake.spool_recording != target->id) {
      Save(*target).IgnoreError();  // No segment without a manifest that says whose it is.
      intake.spool.emplace(target->part, intake.definitions, Spool::Options::Keeping(target->keep_ns));
      for (const ProcessFiles& files : ListProcesses(target->part).value_or(std::vector<ProcessFiles>())) {
        if (files.instance == process.instance) intake.spool->TakeOver(files, now());
      }
      intake.spool_recording = target->id;
      intake.gpu = {};
    }
    intake.gpu.Add(records.device().activities(), intake.ledger.total(), now());
    const RecordCounts before = intake.spool->stored();
    const uint64_t bytes_before = intake.spool->bytes();
    stored.problem = has_room ? intake.spool->Append(records, now())
                              : absl::OutOfRangeError("the disk space that it may use is used up");
    stored.written_bytes = intake.spool->bytes() - bytes_before;
    if (!stored.problem.ok()) {
      for (size_t kind = 0; kind < counts.size(); ++kind) {
        stored.lost[kind] = counts[kind] - (intake.spool->stored()[kind] - before[kind]);
      }
      if (HasDefinitions(meta)) intake.spool->CloseSegment();
    }
    if (meta.end_ns() != 0) intake.spool.reset();
  } else if (intake.spool && HasDefinitions(meta)) {
    intake.spool->CloseSegment();
  }
  stored.rank = RankOf(intake.definitions.process());
  stored.communicates = !intake.definitions.communicators().empty();
  stored.operations = intake.ledger.total();
  stored.operation_bytes = intake.ledger.total_bytes();
  stored.ledger_from_start = intake.ledger.from_start();
  stored.held_bytes = intake.definitions.bytes() + intake.ledger.bytes();
  if (!intake.gpu.Earliest(intake.ledger.total())) stored.finished_ns = intake.gpu.finished_ns();
  stored.pace = intake.ledger.steps().pace();
  if (!meta.devices().empty() || !meta.communicators().empty()) stored.gpu = GpusOf(intake.definitions);
  return stored;
}

void Host::Account(Job& job, TracedProcess& process, const pb::Batch& batch, Recording* target, const Stored& stored) {
  const pb::Meta& meta = batch.records().meta();
  if (std::exchange(process.communicates, stored.communicates) != stored.communicates) MarkLaunchers(process);
  process.heard_ns = now();
  process.rank = stored.rank;
  if (std::exchange(process.operations, stored.operations) != stored.operations) {
    process.operated_ns = now();
    job.stall.NoteProgress(now());
  }
  process.finished_ns = stored.finished_ns;
  process.operation_bytes = stored.operation_bytes;
  process.ledger_from_start = stored.ledger_from_start;
  process.held_bytes = stored.held_bytes;
  process.pace = stored.pace;
  if (!stored.gpu.empty()) process.gpu = stored.gpu;
  if (batch.has_status()) {
    process.status = batch.status();
    process.status.set_problem(batch.status().problem().substr(0, kMaxProblemBytes));
  }
  if (target != nullptr) {
    Member& member = target->Enrol(process);
    member.answered |= meta.begin_ns() != 0;
    member.SetTallies(meta);
    ChargeDisk(job, *target, stored.written_bytes);
    if (target->keep_ns != 0 && CountRecords(batch.records()) != RecordCounts{}) {
      const int64_t pause_ns = now() - std::exchange(target->recorded_ns, now());
      if (pause_ns > target->keep_ns / 2) target->resumed_ns = now();
    }
    if (!stored.problem.ok()) {
      member.CountLoss(stored.lost, LossCause(stored.problem));
      member.entry.set_problem(absl::StrCat("the daemon could not store all of it: ", stored.problem.message()));
    }
    if (meta.end_ns() != 0) {
      member.entry.set_finished(true);
      member.settled = true;
    }
    target->SaveBy(now() + (member.settled ? 0 : kTallyDelayNs));
  }

  const pb::AgentStatus& status = process.status;
  if (const std::shared_ptr<Recording> named = RecordingNamed(job, process.instance, status.recording())) {
    Member& member = named->members[process.instance];
    member.prepared = status.state() == pb::AGENT_RECORDING;
    if (!status.problem().empty() && member.entry.problem().empty()) {
      member.entry.set_problem(status.problem());
      named->SaveBy(now());
    }
    if (status.state() != pb::AGENT_RECORDING && !status.problem().empty() && !member.answered) {
      member.settled = true;  // It failed to begin, and sends no last batch.
    }
  }

  // A process that learns its job's name late moves there, unless that would split a recording.
  if (!meta.has_process() || JobNameOf(meta.process()) == job.name || options_.single_recording) return;
  if (job.running() && job.running()->members.contains(process.instance)) return;
  const absl::StatusOr<std::shared_ptr<Job>> other = JobFor(process.uid, meta.process());
  if (!other.ok()) return;
  (*other)->processes.insert(job.processes.extract(process.instance));
  process.job = *other;
}

pb::Directive Host::DirectiveFor(const Job& job, const TracedProcess& process) const {
  pb::Directive directive;
  const std::shared_ptr<Recording> recording = job.running();
  if (!recording || !recording->Wanted(now())) return directive;
  const auto member = recording->members.find(process.instance);
  if (member == recording->members.end()) return directive;
  const pb::Manifest& head = recording->head;
  const bool self_started = member->second.entry.self_started();
  directive.set_recording(self_started ? kSelfStarted : recording->id);
  directive.set_level(head.level());
  directive.set_forced_flushes(process.forced_flushes);
  if (recording->window.waiting) {
    directive.set_start_ns(kMaxTime);
    return directive;
  }
  if (!self_started) directive.set_start_ns(head.begin_ns() - process.to_host_ns);
  if (head.stop_ns() != 0) directive.set_stop_ns(head.stop_ns() - process.to_host_ns);
  return directive;
}

}  // namespace ndtrace
