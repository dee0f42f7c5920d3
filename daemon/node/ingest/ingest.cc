#include "daemon/node/ingest/ingest.h"

#include "absl/strings/str_cat.h"
#include "base/limits.h"
#include "base/status.h"
#include "daemon/node/recording/files.h"
#include "daemon/node/recording/lifecycle.h"

namespace ndtrace {
namespace {

constexpr size_t kMaxProblemBytes = 1024;
constexpr int64_t kTallyDelayNs = kSecond;
// Well below the silence after which a process counts as unresponsive.
constexpr int64_t kWritePatienceNs = 200 * kMillisecond;
// A ledger grows without any definitions.
constexpr size_t kUncheckedGrowthBytes = size_t{64} << 10;

absl::Status CheckHello(const pb::Process& hello) {
  if (hello.instance() == 0) return absl::InvalidArgumentError("a stream's first batch must describe the process");
  if (hello.time_namespace_offset_ns() < -kMaxTime || hello.time_namespace_offset_ns() > kMaxTime) {
    return absl::InvalidArgumentError("the time namespace's offset is out of range");
  }
  if (hello.rank() < 0 || hello.rank() >= kMaxRanks) {
    return absl::InvalidArgumentError(absl::StrCat("the rank is negative or past the limit of ", kMaxRanks, " ranks"));
  }
  return absl::OkStatus();
}

// Finds the stream's process and notes that it is alive.
absl::StatusOr<TracedProcess*> NoteHeartbeat(JobState& job, const AgentStream& stream, HostTime now) {
  TracedProcess* process = job.FindProcess(stream.instance);
  if (!process || process->stream != stream.attached.stream) return absl::AbortedError("this stream has been replaced");
  process->last_batch_at = now;
  process->dead = process->suspended = false;
  return process;
}

// Keeps the reason for `status` to show, and returns it.
absl::Status Refuse(const AgentStream& stream, const absl::Status& reason) {
  if (const LockedJob job(*stream.attached.job); TracedProcess* process = job->FindProcess(stream.instance)) {
    process->refusal = absl::StrCat("the daemon refused its data: ", reason.message());
  }
  return reason;
}

// The recording that a process means by `id`, or null if it takes part in no such recording.
Recording* RecordingNamed(JobState& job, uint64_t instance, uint64_t id) {
  for (auto it = job.recordings.rbegin(); id != 0 && it != job.recordings.rend(); ++it) {
    const auto found = it->processes.find(instance);
    if (found != it->processes.end() && id == (found->second.entry.self_started() ? kSelfStarted : it->id)) return &*it;
  }
  return nullptr;
}

// If the agent has begun to record by itself, this adds it to the job's recording, which is opened if need be.
void EnrollIfSelfStarted(const NodeOptions& options, const pb::Batch& batch, JobState& job, TracedProcess& process) {
  const pb::AgentStatus& status = batch.status();
  const bool began = batch.recording() == kSelfStarted ||
                     (status.recording() == kSelfStarted &&
                      (status.state() != pb::AGENT_STOPPED || status.exiting() || !status.problem().empty()));
  const auto open = [&] {
    const pb::Level level = status.level() == pb::LEVEL_FULL ? pb::LEVEL_FULL : pb::LEVEL_KERNELS;
    OpenRecording(options, job, {RandomId(), options.now()}, level, options.self_started_length);
  };
  if (options.single_recording && job.recordings.empty()) open();
  if (!began || std::exchange(process.self_started, true)) return;

  if (!job.recordings.empty() && job.recordings.back().ran_out_of_processes && !job.recordings.back().stop_requested) {
    // The job's first processes had come and gone before this one began.
    job.recordings.back().ran_out_of_processes = false;
    job.recordings.back().head.set_end_ns(0);
  }
  if (!job.is_recording() && !options.single_recording) open();
  Recording& recording = job.recordings.back();
  if (options.single_recording && !recording.IsActive(options.now()) && !recording.processes.contains(process.instance))
    return;
  RecordedProcess& recorded = recording.Enroll(process);
  if (!recorded.began) recorded.entry.set_self_started(true);
  recording.SaveBy(options.now());
}

void UpdateProcess(const pb::Batch& batch, const ProcessData::Appended& appended, HostTime now, JobState& job,
                   TracedProcess& process) {
  process.last_batch_at = now;
  const bool may_change_ranks = process.launcher_rank != appended.rank ||
                                process.launcher_world_size != appended.world_size ||
                                process.ledger.widest != appended.ledger.widest;
  process.launcher_rank = appended.rank;
  process.launcher_world_size = appended.world_size;
  if (std::exchange(process.ledger, appended.ledger).operations != appended.ledger.operations) {
    process.last_operation_at = now;
    job.stall.NoteProgress(now);
  }
  if (may_change_ranks) job.UpdateRanks();
  if (!appended.gpus.empty()) process.gpus = appended.gpus;
  if (batch.has_stacks() && process.stack_waiters > 0)
    process.stacks = std::make_shared<pb::ProcessStacks>(batch.stacks());
  if (!batch.has_status()) return;
  process.status = batch.status();
  process.status.set_problem(batch.status().problem().substr(0, kMaxProblemBytes));
  if (batch.status().detach().reason().size() > kMaxProblemBytes)
    process.status.mutable_detach()->mutable_reason()->resize(kMaxProblemBytes);
}

std::string LossCause(const absl::Status& status) {
  if (absl::IsDataLoss(status)) return "malformed";
  if (absl::IsOutOfRange(status)) return "disk_quota";
  if (absl::IsDeadlineExceeded(status)) return "disk_slow";
  return absl::IsResourceExhausted(status) ? "disk_full" : "disk_error";
}

void UpdateRecording(const pb::Records& records, HostTime now, Recording& recording, RecordedProcess& recorded) {
  recorded.began |= records.meta().begin_ns() != 0;
  recorded.SetTallies(records.meta());
  if (recording.keep_ns != 0 && CountRecords(records) != RecordCounts{}) {
    if (now - std::exchange(recording.last_records_at, now) > recording.keep_ns / 2) recording.resumed_at = now;
  }
  recording.SaveBy(now + kTallyDelayNs);
}

void CountWriteFailure(const ProcessData::Written& written, RecordedProcess& recorded) {
  recorded.CountLoss(written.lost, LossCause(written.status));
  recorded.entry.set_problem(absl::StrCat("the daemon could not store all of it: ", written.status.message()));
}

// Passes what the agent says of its state on to the recording that it names.
void ApplyAgentStatus(const TracedProcess& process, HostTime now, JobState& job) {
  const pb::AgentStatus& status = process.status;
  Recording* named = RecordingNamed(job, process.instance, status.recording());
  if (named == nullptr) return;
  RecordedProcess& recorded = named->processes[process.instance];
  recorded.prepared = status.state() == pb::AGENT_RECORDING;
  if (status.problem().empty()) return;
  if (recorded.entry.problem().empty()) {
    recorded.entry.set_problem(status.problem());
    named->SaveBy(now);
  }
  recorded.done |= !recorded.prepared && !recorded.began;  // It failed to begin, and sends no last batch.
}

pb::Directive DirectiveFor(JobState& job, uint64_t instance, HostTime now) {
  pb::Directive directive;
  const Recording* recording = job.running();
  const TracedProcess* process = job.FindProcess(instance);
  if (process != nullptr) directive.set_stack_requests(process->stack_requests);
  if (!recording || !process || !recording->IsActive(now) || !recording->processes.contains(instance)) return directive;
  const bool self_started = recording->processes.at(instance).entry.self_started();
  directive.set_recording(self_started ? kSelfStarted : recording->id);
  directive.set_level(recording->head.level());
  directive.set_detach(recording->detach);
  directive.set_forced_flushes(process->forced_flushes);
  if (recording->window.waiting) {
    directive.set_start_ns(kMaxTime);
    return directive;
  }
  if (!self_started) directive.set_start_ns(process->OnOwnClock(recording->begin()));
  if (recording->head.stop_ns() != 0) directive.set_stop_ns(process->OnOwnClock(recording->stop()));
  return directive;
}

}  // namespace

absl::StatusOr<std::optional<pb::Directive>> Ingest::Receive(AgentStream& stream, const pb::Batch& batch) const {
  const pb::Meta& meta = batch.records().meta();
  if (!stream.attached.job) {
    NDT_RETURN_IF_ERROR(CheckHello(meta.process()));
    NDT_ASSIGN_OR_RETURN(stream.attached, jobs_.Attach(stream.uid, stream.pid, meta.process()));
    stream.instance = meta.process().instance();
  }
  if (HasDefinitions(meta) || stream.memory_bytes > stream.checked_bytes + kUncheckedGrowthBytes) {
    stream.checked_bytes = stream.memory_bytes;
    NDT_RETURN_IF_ERROR(NoteHeartbeat(*LockedJob(*stream.attached.job), stream, jobs_.now()).status());
    if (const absl::Status room = jobs_.EnforceMemoryLimit(stream.uid); !room.ok()) return Refuse(stream, room);
  }
  NDT_RETURN_IF_ERROR(Store(stream, batch));
  if (meta.has_process() && JobNameOf(meta.process()) != stream.attached.job->id().name &&
      !jobs_.options().single_recording) {
    jobs_.MoveToNamedJob(meta.process(), stream.attached);
  }
  pb::Directive directive = DirectiveFor(*LockedJob(*stream.attached.job), stream.instance, jobs_.now());
  std::string serialised = directive.SerializeAsString();
  if (stream.directive == serialised) return std::nullopt;
  stream.directive = std::move(serialised);
  return directive;
}

absl::Status Ingest::Store(AgentStream& stream, const pb::Batch& batch) const {
  Job& job = *stream.attached.job;
  WriteTarget to{stream.attached.job, stream.instance};
  {
    const LockedJob locked(job);
    NDT_ASSIGN_OR_RETURN(TracedProcess* const process, NoteHeartbeat(*locked, stream, jobs_.now()));
    to.data = process->data;
    EnrollIfSelfStarted(jobs_.options(), batch, *locked, *process);
    Recording* running = locked->running();
    if (running && running->IsActive(jobs_.now()) && !running->processes.contains(stream.instance)) {
      running->Enroll(*process);
      running->SaveBy(jobs_.now());
    }
    const Recording* named = RecordingNamed(*locked, stream.instance, batch.recording());
    if (named && !named->processes.at(stream.instance).entry.finished()) {
      to.folder = named->folder;
      to.keep_ns = named->keep_ns;
    }
  }
  const absl::StatusOr<ProcessData::Appended> appended =
      to.data->Append(stream.instance, batch, to.folder, jobs_.now());
  if (!appended.ok()) return Refuse(stream, appended.status());

  stream.memory_bytes = appended->ledger.memory_bytes;
  bool first_communicator = false;
  {
    const LockedJob locked(job);
    TracedProcess* process = locked->FindProcess(stream.instance);
    if (process != nullptr) {
      first_communicator = process->ledger.has_communicators != appended->ledger.has_communicators;
      UpdateProcess(batch, *appended, jobs_.now(), *locked, *process);
    }
    if (Recording* recording = to.folder ? locked->FindRecording(*to.folder) : nullptr) {
      RecordedProcess& recorded = process ? recording->Enroll(*process) : recording->processes.at(stream.instance);
      UpdateRecording(batch.records(), jobs_.now(), *recording, recorded);
      if (appended->recorded && recorded.unwritten++ == 0) recorded.written_at = jobs_.now();
    }
    if (process != nullptr) ApplyAgentStatus(*process, jobs_.now(), *locked);
  }
  if (appended->recorded) QueueWrite(to, batch.records());
  job.NotifyChange();
  if (first_communicator) jobs_.UpdateLaunchers(job, stream.instance);
  return absl::OkStatus();
}

void Ingest::QueueWrite(const WriteTarget& target, const pb::Records& records) const {
  const void* owner = target.data.get();
  const HostTime now = jobs_.now();
  if (!writes_.IsBehind(owner)) {
    writes_.Add(owner, 0, kWritePatienceNs, [=, this, copy = records] { Write(target, copy, now); });
    return;
  }
  // Records that have to wait are serialised, which takes a fraction of the memory.
  std::string bytes = records.SerializeAsString();
  if (!writes_.HasRoom(owner, bytes.size(), /*urgent=*/false)) {
    // The recording's beginning and end are kept, if nothing else is.
    pb::Records bounds;
    bounds.mutable_meta()->set_begin_ns(records.meta().begin_ns());
    bounds.mutable_meta()->set_end_ns(records.meta().end_ns());
    bytes = bounds.SerializeAsString();
    const bool keeps_bounds = bounds.meta().ByteSizeLong() > 0 && writes_.HasRoom(owner, bytes.size(), /*urgent=*/true);
    target.data->Drop(records);
    const LockedJob locked(*target.job);
    Recording* recording = locked->FindRecording(*target.folder);
    if (recording == nullptr) return;
    RecordedProcess& recorded = recording->processes.at(target.instance);
    CountWriteFailure({.lost = CountRecords(records), .status = absl::DeadlineExceededError("its disk is too slow")},
                      recorded);
    recorded.unwritten -= !keeps_bounds;
    if (!keeps_bounds) return;
  }
  const size_t size = bytes.size();
  writes_.Add(owner, size, kWritePatienceNs, [=, this, bytes = std::move(bytes)] {
    pb::Records parsed;
    parsed.ParseFromString(bytes);
    Write(target, parsed, now);
  });
}

void Ingest::Write(const WriteTarget& target, const pb::Records& records, HostTime arrived_at) const {
  Job& job = *target.job;
  const ProcessData::Destination to{target.folder, target.keep_ns, !disk_.budget().Exhausted(job.id().uid),
                                    [&] { SaveManifest(jobs_.options(), job, *target.folder).IgnoreError(); }};
  const ProcessData::Written written = target.data->Write(target.instance, records, to, arrived_at);
  const LockedJob locked(job);
  Recording* recording = locked->FindRecording(*target.folder);
  if (recording == nullptr) return;
  RecordedProcess& recorded = recording->processes.at(target.instance);
  --recorded.unwritten;
  recorded.written_at = jobs_.now();
  if (!written.status.ok()) CountWriteFailure(written, recorded);
  if (records.meta().end_ns() != 0) {
    recorded.entry.set_finished(true);
    recorded.done = true;
  }
  recording->SaveBy(jobs_.now() + (recorded.done ? 0 : kTallyDelayNs));
  ChargeDisk(job.id().uid, written.bytes, *recording);
  if (recorded.done) job.NotifyChange();
}

void Ingest::ChargeDisk(uid_t uid, int64_t bytes, Recording& recording) const {
  recording.disk_bytes += bytes;
  recording.disk_bytes_exact = false;
  disk_.budget().Charge(uid, bytes);
  if (recording.IsActive(jobs_.now()) && !disk_.budget().Shortage(uid).empty()) disk_.RequestSweep();
}

void Ingest::Close(const AgentStream& stream) const {
  if (!stream.attached.job) return;
  const LockedJob job(*stream.attached.job);
  TracedProcess* process = job->FindProcess(stream.instance);
  if (process == nullptr || process->stream != stream.attached.stream) return;
  process->stream = 0;
  process->closed_at = jobs_.now();
  stream.attached.job->NotifyChange();
}

}  // namespace ndtrace
