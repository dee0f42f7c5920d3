// Host's upkeep: liveness, deadlines, manifests, and what an earlier daemon left.

#include "daemon/server/host.h"

#include <algorithm>
#include <chrono>
#include <limits>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "base/status.h"
#include "daemon/clock/probe_log.h"
#include "daemon/store/capture.h"

namespace ndtrace {
namespace {

// A dead process's last batches may still be in its socket, which a forked child may hold open for ever.
constexpr int64_t kSocketDrainNs = kSecond;
// For a process whose pid tells nothing, this long without a stream stands for death.
constexpr int64_t kPresumedDeadNs = 10 * kSecond;
constexpr int64_t kProbeSaveNs = 2 * kSecond;
constexpr int64_t kSaveRetryNs = 5 * kSecond;
constexpr char kRestartNote[] = "The daemon was restarted during the recording; records from that time may be missing.";

}  // namespace

void Host::Tick() {
  std::vector<std::pair<std::shared_ptr<TracedProcess>, pid_t>> quiet;
  Lock lock(mutex_);
  for (const auto& [instance, process] : processes_) {
    if (!process->dead && (process->stream == 0 || now() - process->heard_ns >= kSocketDrainNs)) {
      quiet.emplace_back(process, process->pid);
    }
  }
  lock.unlock();
  for (const auto& [process, pid] : quiet) {
    const uint64_t start_ticks = options_.start_ticks(pid);
    lock.lock();
    if (process->pid == pid) CheckLife(*process, start_ticks);
    const bool dead = process->dead;
    lock.unlock();
    // A stream that is still storing a batch keeps its spool.
    const Lock intake(process->intake.mutex, std::try_to_lock);
    if (dead && intake.owns_lock() && process->intake.spool) process->intake.spool->CloseSegment();
  }
  lock.lock();
  std::vector<std::pair<std::shared_ptr<Job>, std::shared_ptr<Recording>>> replaced;
  for (const auto& job : jobs_) {
    if (std::shared_ptr<Recording> recording = FollowLedger(*job)) replaced.emplace_back(job, std::move(recording));
    job->Advance(now(), options_.single_recording);
  }
  ForgetOldJobs();
  lock.unlock();
  for (const auto& [job, recording] : replaced) Discard(*job, recording);
  changed_.notify_all();
  SaveDue(now());
}

void Host::CheckLife(TracedProcess& process, uint64_t start_ticks) {
  const int64_t silence_ns = now() - process.heard_ns;
  if (process.start_ticks == 0) {
    process.dead |= process.stream == 0 && silence_ns >= kPresumedDeadNs;
  } else {
    process.dead |= start_ticks != process.start_ticks && (process.stream == 0 || silence_ns >= kSocketDrainNs);
  }
}

void Host::Forget(Job& job) {
  for (const auto& [instance, process] : job.processes) processes_.erase(instance);
  job.processes.clear();
  job.stall.evidence.reset();
}

void Host::ForgetOldJobs() {
  std::map<uid_t, size_t> ended;
  for (size_t i = jobs_.size(); i-- > 0;) {
    Job& job = *jobs_[i];
    if (!job.alive() && !job.running() && ++ended[job.uid] > options_.max_ended_ledgers) Forget(job);
  }
  std::erase_if(
      jobs_, [](const auto& job) { return job->processes.empty() && job->recordings.empty() && !job->stall.evidence; });
}

std::shared_ptr<Recording> Host::Running(uint64_t recording) const {
  for (const auto& job : jobs_) {
    if (auto running = job->running(); running && running->id == recording) return running;
  }
  return nullptr;
}

bool Host::IsRecording(uint64_t recording) {
  const Lock lock(mutex_);
  return Running(recording) != nullptr;
}

void Host::KeepProbe(uint64_t recording, const pb::ClockExchange& exchange) {
  const Lock lock(mutex_);
  const std::shared_ptr<Recording> running = Running(recording);
  if (!running || !running->head.has_probes()) return;
  // Else the bounded log would thin out until the window had no probes. A window reaches back over a pause.
  const int64_t oldest_ns = running->recorded_ns - 2 * running->keep_ns;
  if (running->keep_ns != 0 && oldest_ns > running->resumed_ns) {
    pb::ClockProbes& probes = *running->head.mutable_probes();
    auto& kept = *probes.mutable_exchanges();
    kept.erase(kept.begin(), std::ranges::find_if(kept, [&](const auto& each) { return each.sent_ns() >= oldest_ns; }));
    if (kept.size() < kMaxExchanges / 4) probes.set_window_ns(probes.window_ns() / 2);
  }
  KeepFastest(exchange, *running->head.mutable_probes());
  running->SaveBy(now() + kProbeSaveNs);
}

void Host::Interrupt() {
  const Lock lock(mutex_);
  interrupted_ = true;
  changed_.notify_all();
}

bool Host::Await(Lock& lock, Job& job, const std::function<bool()>& done) {
  while (!interrupted_) {
    job.Advance(now(), options_.single_recording);
    if (done()) return true;
    changed_.wait_for(lock, std::chrono::milliseconds(50));
  }
  return false;
}

std::shared_ptr<Recording> Host::Open(Job& job, const RecordingPlan& plan, pb::Level level,
                                      const RecordingLength& length) {
  auto recording = std::make_shared<Recording>();
  pb::Manifest& head = recording->head;
  head.set_host(options_.name);
  head.set_job(job.name);
  head.set_uid(job.uid);
  head.set_attempt(job.attempt);
  head.set_restart_count(job.restart_count);
  head.set_recording(plan.id);
  if (!plan.roster.entries().empty()) *head.mutable_roster() = plan.roster;
  head.set_place(plan.place);
  if (options_.single_recording) head.set_launch(options_.launch);
  head.set_part(RandomId());
  head.set_level(level);
  head.set_source("agent");
  head.set_clock_id(options_.clock_id);
  if (!plan.clock_reference.empty() && plan.clock_reference != options_.clock_id) {
    head.mutable_probes()->set_reference(plan.clock_reference);
  }
  head.set_begin_ns(plan.begin_ns);
  head.set_host_to_wall_ns(absl::GetCurrentTimeNanos() - now());
  recording->window = {.asked = length, .counting = length.in_steps(), .count_at_ns = plan.begin_ns};
  int64_t duration_ns = length.in_steps() ? 0 : length.duration_ns;
  if (duration_ns == 0 && (length.in_steps() || !options_.single_recording)) {
    duration_ns = options_.default_duration_ns;
    head.set_default_limit(duration_ns != 0);
  }
  if (duration_ns != 0) head.set_stop_ns(plan.begin_ns + duration_ns);

  recording->id = plan.id;
  recording->part = options_.state_dir;
  if (!options_.single_recording) recording->part /= absl::StrFormat("%016x", plan.id);
  recording->part /= PartName(head.part());
  for (const auto& [instance, process] : job.processes) {
    if (!process->ended()) recording->Enrol(*process);
  }
  recording->SaveBy(now());
  job.recordings.push_back(recording);
  return recording;
}

absl::Status Host::Save(Recording& recording) {
  const Lock writing(recording.manifest_mutex);
  Lock lock(mutex_);
  if (recording.save_by_ns == 0 || recording.discarded) return absl::OkStatus();
  recording.save_by_ns = 0;
  recording.head.set_saved_ns(now());
  const pb::Manifest manifest = recording.Manifest();
  lock.unlock();
  absl::Status status = MakeFolders(recording.part);
  if (status.ok()) status = WriteManifest(recording.part, manifest);
  lock.lock();
  const bool failed_before = std::exchange(recording.save_failed, !status.ok());
  if (!status.ok()) recording.SaveBy(now() + kSaveRetryNs);
  lock.unlock();
  if (!status.ok() && !failed_before) options_.log(absl::StrCat(status.message()));
  return status;
}

void Host::SaveDue(int64_t due_ns) {
  std::vector<std::shared_ptr<Recording>> due;
  Lock lock(mutex_);
  for (const auto& job : jobs_) {
    for (const auto& recording : job->recordings) {
      if (recording->save_by_ns != 0 && recording->save_by_ns <= due_ns) due.push_back(recording);
    }
  }
  lock.unlock();
  for (const auto& recording : due) Save(*recording).IgnoreError();
}

void Host::Flush() { SaveDue(std::numeric_limits<int64_t>::max()); }

void Host::Discard(Job& job, const std::shared_ptr<Recording>& recording) {
  Lock lock(mutex_);
  recording->discarded = true;
  std::erase(job.recordings, recording);
  const auto processes = job.processes;
  lock.unlock();
  // Whoever is writing to it finishes first, and whoever comes later sees that it is discarded.
  for (const auto& [instance, process] : processes) {
    const Lock intake(process->intake.mutex);
    if (process->intake.spool_recording == recording->id) process->intake.spool.reset();
  }
  const Lock writing(recording->manifest_mutex);
  std::error_code ignored;
  std::filesystem::remove_all(options_.single_recording ? recording->part : recording->part.parent_path(), ignored);
}

void Host::Restore() {
  std::vector<Part> parts;
  std::error_code error;
  std::filesystem::remove_all(options_.state_dir / kSnapshotsFolder, error);
  for (std::filesystem::directory_iterator it(options_.state_dir, error), end; !error && it != end;
       it.increment(error)) {
    std::error_code ignored;
    if (!it->is_directory(ignored)) continue;
    if (it->path().filename() == kReportsFolder || it->path().filename() == kLedgersFolder) continue;
    absl::StatusOr<Capture> capture = OpenCapture(it->path());
    if (!capture.ok()) {
      options_.log(absl::StrCat("passing over a folder: ", capture.status().message()));
      continue;
    }
    for (Part& part : capture->parts) {
      if (part.manifest.has_roster()) *part.manifest.mutable_roster() = capture->roster;
      if (part.manifest.recording() == 0) options_.log("passing over " + part.folder.string() + ": it has no manifest");
      // Without its manifest, nobody knows whose it is.
      if (part.manifest.recording() != 0) parts.push_back(std::move(part));
    }
  }
  const auto wall_ns = [](const Part& part) { return part.manifest.begin_ns() + part.manifest.host_to_wall_ns(); };
  std::sort(parts.begin(), parts.end(), [&](const Part& a, const Part& b) { return wall_ns(a) < wall_ns(b); });
  const Lock lock(mutex_);
  for (Part& part : parts) RestorePart(part.folder, std::move(part.manifest));
  RestoreEvidence();
  ForgetOldJobs();
}

std::shared_ptr<Job> Host::RestoredJob(uid_t uid, const std::string& name, uint32_t attempt) {
  for (const auto& job : jobs_) {
    if (job->uid == uid && job->name == name && job->attempt == attempt) return job;
  }
  return jobs_.emplace_back(std::make_shared<Job>(Job{.uid = uid, .name = name, .attempt = attempt}));
}

void Host::RestorePart(const std::filesystem::path& part, pb::Manifest manifest) {
  const std::shared_ptr<Job> job = RestoredJob(manifest.uid(), manifest.job(), manifest.attempt());
  job->restart_count = manifest.restart_count();
  if (const std::shared_ptr<Recording> superseded = job->running()) {
    superseded->head.set_end_ns(std::max(superseded->head.begin_ns(), manifest.begin_ns()));
  }

  auto recording = std::make_shared<Recording>();
  const bool same_boot = manifest.clock_id() == options_.clock_id;
  for (const pb::ProcessEntry& entry : manifest.processes()) {
    Member& member = recording->members[entry.instance()];
    member.entry = entry;
    for (pb::Tally& tally : *member.entry.mutable_tallies()) {
      for (const pb::Tally& own : entry.daemon_losses()) {
        if (own.kind() != tally.kind()) continue;
        for (const auto& [cause, count] : own.lost()) (*tally.mutable_lost())[cause] -= count;
      }
    }
    member.answered = !entry.tallies().empty();
    member.settled = entry.finished();

    std::shared_ptr<TracedProcess>& process = processes_[entry.instance()];
    if (!process) {
      process = job->processes[entry.instance()] = std::make_shared<TracedProcess>();
      process->instance = entry.instance();
      process->uid = job->uid;
      process->job = job;
    }
    process->pid = entry.pid();
    process->start_ticks = entry.start_ticks();
    process->to_host_ns = entry.to_host_ns();
    if (entry.has_rank()) process->rank = entry.rank();
    process->world_size = entry.world_size();
    process->adopted |= entry.self_started();
    process->status.set_exiting(entry.exited());
    process->heard_ns = process->operated_ns = now();
    process->dead = !same_boot;
    CheckLife(*process, options_.start_ticks(entry.pid()));
  }
  manifest.clear_processes();
  recording->id = manifest.recording();
  recording->part = part;
  recording->window = {.asked = {manifest.skip_steps(), manifest.steps()}};
  recording->window.counting = recording->window.asked.in_steps() && manifest.default_limit();
  recording->head = std::move(manifest);
  RestoreRequest(*job, *recording,
                 absl::GetCurrentTimeNanos() - recording->head.begin_ns() - recording->head.host_to_wall_ns());
  if (!recording->ended()) {
    const auto& notes = recording->head.notes();
    if (std::find(notes.begin(), notes.end(), kRestartNote) == notes.end()) recording->head.add_notes(kRestartNote);
    // Times of this boot mean nothing on that recording's clock.
    if (!same_boot) recording->head.set_end_ns(recording->head.begin_ns());
    recording->SaveBy(now());
  }
  job->recordings.push_back(std::move(recording));
}

}  // namespace ndtrace
