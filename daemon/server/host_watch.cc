// Host's part in watching jobs that nobody is asking about: slowdowns, rolling recordings and metrics.

#include <algorithm>
#include <fstream>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "base/text.h"
#include "daemon/server/host.h"
#include "daemon/store/capture.h"

namespace ndtrace {
namespace {

// After an attempt that made no recording.
constexpr int64_t kAttemptPauseNs = 60 * kSecond;
constexpr size_t kMaxReasonBytes = 256;
// Beside a recording's part.
constexpr char kRequestFile[] = "request";
constexpr char kOutcomeFile[] = "outcome";

absl::Status SaveBeside(const Recording& recording, const char* name, const google::protobuf::MessageLite& message) {
  const std::filesystem::path path = recording.part.parent_path() / name;
  std::ofstream file(path, std::ios::binary);
  file << message.SerializeAsString();
  file.close();
  return file ? absl::OkStatus() : absl::ErrnoToStatus(errno, "cannot write " + path.string());
}

// Empty if the file is missing or damaged.
template <typename Message>
Message LoadBeside(const Recording& recording, const char* name) {
  std::ifstream file(recording.part.parent_path() / name, std::ios::binary);
  Message message;
  return message.ParseFromString(std::string(std::istreambuf_iterator<char>(file), {})) ? message : Message();
}

// Ranks keep in step, so one stands for all.
const TracedProcess* PacemakerOf(const Job& job) {
  const TracedProcess* chosen = nullptr;
  for (const auto& [instance, process] : job.processes) {
    if (process->ended() || process->pace.period == 0) continue;
    if (chosen == nullptr || process->rank.value_or(INT32_MAX) < chosen->rank.value_or(INT32_MAX)) {
      chosen = process.get();
    }
  }
  return chosen;
}

bool CapturedWithin(const Job& job, int64_t interval_ns, int64_t now_ns) {
  return job.watch.captured_ns && now_ns - *job.watch.captured_ns < interval_ns;
}

}  // namespace

std::vector<SlowedJob> Host::FindSlowedJobs() {
  const AutomaticOptions& automatic = options_.automatic;
  std::vector<SlowedJob> slowed;
  const Lock lock(mutex_);
  if (automatic.threshold == 0 || interrupted_) return slowed;
  for (const auto& job : jobs_) {
    JobWatch& watch = job->watch;
    const TracedProcess* process = PacemakerOf(*job);
    // Recording slows a job a little.
    if (process == nullptr || job->running()) {
      watch.detector.Pause();
      watch.slowed_ns.reset();
      continue;
    }
    if (std::exchange(watch.instance, process->instance) != process->instance) watch.detector = {};
    watch.detector.Observe(process->pace);
    const std::optional<Slowdown> slowdown = watch.detector.Check(automatic.threshold);
    if (!slowdown || CapturedWithin(*job, automatic.interval_ns, now()) || now() < watch.retry_at_ns) {
      watch.slowed_ns.reset();
      continue;
    }
    if (!watch.slowed_ns) watch.slowed_ns = now();
    if (now() - *watch.slowed_ns < job->TurnNs()) continue;
    watch.retry_at_ns = now() + std::min(kAttemptPauseNs, automatic.interval_ns);
    SlowedJob& found = slowed.emplace_back();
    found.job.set_name(job->name);
    found.job.set_uid(job->uid);
    found.slowdown = *slowdown;
  }
  return slowed;
}

std::vector<DueSample> Host::FindDueSamples() {
  std::vector<DueSample> due;
  const Lock lock(mutex_);
  for (const auto& job : jobs_) {
    JobWatch& watch = job->watch;
    if (interrupted_ || !watch.sampling || !job->alive() || job->running() || now() < watch.retry_at_ns) continue;
    if (CapturedWithin(*job, watch.sampling->every_ns() + job->TurnNs(), now())) continue;
    watch.retry_at_ns = now() + watch.sampling->every_ns() / 2;
    due.push_back({*watch.sampling, job->StepNs()});
  }
  return due;
}

absl::Status Host::Claim(const Caller& caller, const pb::PeerClaim& claim) {
  const Lock lock(mutex_);
  NDT_ASSIGN_OR_RETURN(const std::shared_ptr<Job> job, Select(caller, claim.job(), Purpose::kInspect));
  if (CapturedWithin(*job, claim.interval_ns(), now())) {
    return absl::AlreadyExistsError(
        absl::StrCat("an automatic capture was begun ", FormatDuration(now() - *job->watch.captured_ns), " ago"));
  }
  job->watch.captured_ns = now();
  return absl::OkStatus();
}

void Host::KeepOutcome(const pb::AutomaticCapture& outcome) {
  Lock lock(mutex_);
  ++(outcome.problem().empty() ? reports_kept_ : reports_failed_);
  const absl::StatusOr<Held> held = SelectRecording({.admin = true}, {}, Purpose::kFetch, outcome.recording());
  if (!held.ok() || !held->recording->automatic) return;
  held->recording->automatic->MergeFrom(outcome);
  held->recording->measured = false;
  lock.unlock();
  SaveBeside(*held->recording, kOutcomeFile, outcome).IgnoreError();  // The log has it too.
}

void Host::TakeRequest(Job& job, Recording& recording, const pb::StartRequest& request, int64_t age_ns) const {
  recording.keep_ns = request.keep_ns();
  if (request.automatic().empty() && std::exchange(job.watch.sampling, std::nullopt)) job.watch.sampling_stopped = true;
  if (request.every_ns() != 0) {
    job.watch.sampling_stopped = false;
    job.watch.sampling = request;
    job.watch.captured_ns = now() - age_ns;
  }
  if (request.automatic().empty()) return;
  recording.automatic.emplace().set_recording(recording.id);
  recording.automatic->set_reason(request.automatic().substr(0, kMaxReasonBytes));
  job.watch.captured_ns = now() - age_ns;
  // The slower pace becomes the usual one, so that one slowdown makes one recording.
  job.watch.detector = {};
}

absl::Status Host::SaveRequest(const Recording& recording, const pb::StartRequest& request) {
  if (request.keep_ns() == 0 && request.automatic().empty()) return absl::OkStatus();
  return SaveBeside(recording, kRequestFile, request);
}

void Host::RestoreRequest(Job& job, Recording& recording, int64_t age_ns) const {
  TakeRequest(job, recording, LoadBeside<pb::StartRequest>(recording, kRequestFile), age_ns);
  job.watch.sampling.reset();  // It may have been stopped since. If not, another host's next sample renews it.
  if (recording.automatic) recording.automatic->MergeFrom(LoadBeside<pb::AutomaticCapture>(recording, kOutcomeFile));
}

absl::StatusOr<std::shared_ptr<const std::filesystem::path>> Host::Snapshot(const Recording& recording,
                                                                            const pb::Manifest& manifest) const {
  std::shared_ptr<const std::filesystem::path> folder(
      new std::filesystem::path(options_.state_dir / kSnapshotsFolder / PartName(RandomId())),
      [](const std::filesystem::path* path) {
        std::error_code ignored;
        std::filesystem::remove_all(*path, ignored);
        delete path;
      });
  NDT_RETURN_IF_ERROR(MakeFolders(*folder));
  NDT_RETURN_IF_ERROR(WriteManifest(*folder, manifest));
  NDT_ASSIGN_OR_RETURN(const std::vector<ProcessFiles> processes, ListProcesses(recording.part));
  for (const ProcessFiles& files : processes) {
    // Segments go oldest first, so linking the newest first leaves no gap.
    for (size_t i = files.segments.size(); i-- > 0;) {
      const std::filesystem::path& segment = files.segments[i];
      if (link(segment.c_str(), (*folder / segment.filename()).c_str()) == 0) continue;
      if (errno == ENOENT) break;
      return absl::ErrnoToStatus(errno, "cannot make hard links in the daemon's state folder for a snapshot");
    }
  }
  return folder;
}

HostMeasures Host::Measures() {
  HostMeasures measures;
  const Lock lock(mutex_);
  measures.reports_kept = reports_kept_;
  measures.reports_failed = reports_failed_;
  for (const auto& job : jobs_) {
    for (const auto& recording : job->recordings) measures.unsaved_recordings += recording->save_failed;
    if (!job->alive() || job->is_launcher()) continue;
    HostMeasures::OfJob& each = measures.jobs.emplace_back();
    each.status = StatusOf(*job);
    each.usual_step_ns = job->watch.detector.Usual();
    if (const std::shared_ptr<Recording> running = job->running()) each.probes = running->head.probes();
    each.automatic_captures =
        std::ranges::count_if(job->recordings, [](const auto& recording) { return recording->automatic.has_value(); });
  }
  return measures;
}

}  // namespace ndtrace
