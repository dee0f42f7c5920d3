#include "daemon/node/recording/lifecycle.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "daemon/node/recording/files.h"
#include "proto/roster.h"

namespace ndtrace {
namespace {

// Agents flush twice a second.
constexpr int64_t kCountPeriodNs = 500 * kMillisecond;
// A count reads all that one process has recorded. The pause after it is this many times as long.
constexpr int64_t kCountPauseFactor = 5;
constexpr size_t kMaxReasonBytes = 256;

uint64_t OperationsSinceRequest(const RecordedProcess& recorded, uint64_t repeated) {
  return repeated - std::min(repeated, recorded.repeated_at_request);
}

struct StepsPassed {
  StepProgress progress;
  uint64_t steps = 0;
};

// The most steps that any process has made since the request. Beginning early costs less than beginning late.
StepsPassed MostStepsPassed(const JobState& job, const Recording& recording) {
  StepsPassed most;
  for (const auto& [instance, recorded] : recording.processes) {
    const auto found = job.processes.find(instance);
    if (found == job.processes.end() || found->second.ended() || found->second.ledger.progress.period == 0) continue;
    const StepProgress progress = recording.window.Corrected(found->second.ledger.progress);
    const uint64_t steps = OperationsSinceRequest(recorded, progress.repeated) / progress.period;
    if (most.progress.period == 0 || steps > most.steps) most = {progress, steps};
  }
  return most;
}

void ExtendDefaultLimit(const NodeOptions& options, Recording& recording) {
  if (recording.head.default_limit()) recording.head.set_stop_ns(options.now() + options.default_duration_ns);
}

// Returns the folder of a recording that a postponed one has replaced, or null.
std::shared_ptr<PartFolder> SkipStepsByLedger(const NodeOptions& options, JobState& job) {
  const HostTime now = options.now();
  Recording* recording = job.running();
  if (!recording || !recording->window.counting || !recording->IsActive(now) || recording->stop_requested)
    return nullptr;
  StepWindow& window = recording->window;
  const StepsPassed passed = MostStepsPassed(job, *recording);
  if (window.waiting) {
    if (passed.progress.period != 0 && std::exchange(window.unrecorded, passed.steps) != passed.steps) {
      window.last_step_at = now;
    }
    ExtendDefaultLimit(options, *recording);
    if (!job.alive() || !window.MustBegin(passed.progress, now)) return nullptr;
    window.waiting = false;
    recording->head.set_begin_ns(now + kLeadNs);
    recording->SaveBy(now);
    return nullptr;
  }
  // `run` records from the first CUDA call, as it cannot know yet whether there will be a ledger to count by.
  if (!options.single_recording || window.postponed || window.step_operations == 0 ||
      !window.CanPostpone(passed.progress, passed.steps)) {
    return nullptr;
  }
  const Recording replaced = std::move(*recording);
  job.recordings.pop_back();
  Recording& later = OpenRecording(options, job, {RandomId(), now}, replaced.head.level(), replaced.window.length);
  later.window.step_operations = replaced.window.step_operations;
  PostponeIfWorthwhile(job, later, now);
  return replaced.folder;
}

void ApplyStepCount(const NodeOptions& options, const StepCount& count, JobState& job, Recording& recording) {
  StepWindow& window = recording.window;
  const TracedProcess* process = job.FindProcess(count.instance);
  const auto recorded = recording.processes.find(count.instance);
  const StepProgress progress = process != nullptr ? process->ledger.progress : StepProgress();
  if (count.trusted()) window.step_operations = count.operations;
  if (window.postponed && progress.period != 0 && recorded != recording.processes.end() && recorded->second.began) {
    window.unrecorded =
        OperationsSinceRequest(recorded->second, progress.repeated_at_mark) / window.Corrected(progress).period;
  }
  const bool enough = window.HasEnoughSteps(
      count, progress, std::max<size_t>(recording.processes.size(), RosterSize(recording.head.roster())));
  if (std::exchange(window.counted, count.steps) < count.steps) ExtendDefaultLimit(options, recording);
  recording.SaveBy(options.now());
  if (!enough) return;
  window.counting = false;
  const bool has_end = window.length.steps != 0 || window.length.duration_ns != 0;
  if (!has_end && !options.single_recording) return;
  recording.StopAt(has_end ? options.now() + std::max(window.length.duration_ns, kLeadNs) : HostTime{}, options.now());
}

}  // namespace

Recording& OpenRecording(const NodeOptions& options, JobState& job, const RecordingPlan& plan, pb::Level level,
                         const RecordingLength& length) {
  Recording recording{.id = plan.id,
                      .window = {.length = length, .counting = length.in_steps(), .next_count_at = plan.begin}};
  pb::Manifest& head = recording.head;
  head.set_host(options.name);
  head.set_job(job.id.name);
  head.set_uid(job.id.uid);
  head.set_attempt(job.id.attempt);
  head.set_restart_count(job.restart_count);
  head.set_recording(plan.id);
  if (RosterSize(plan.roster) > 0) *head.mutable_roster() = plan.roster;
  head.set_place(plan.place);
  if (options.single_recording) head.set_launch(options.launch);
  head.set_part(RandomId());
  head.set_level(level);
  head.set_source("agent");
  head.set_clock_id(options.clock_id);
  if (!plan.clock_reference.empty() && plan.clock_reference != options.clock_id) {
    head.mutable_probes()->set_reference(plan.clock_reference);
  }
  head.set_begin_ns(plan.begin);
  head.set_host_to_wall_ns(absl::GetCurrentTimeNanos() - options.now());
  int64_t duration_ns = length.in_steps() ? 0 : length.duration_ns;
  if (duration_ns == 0 && (length.in_steps() || !options.single_recording)) {
    duration_ns = options.default_duration_ns;
    head.set_default_limit(duration_ns != 0);
  }
  if (duration_ns != 0) head.set_stop_ns(plan.begin + duration_ns);

  std::filesystem::path capture = options.state_dir;
  if (!options.single_recording) capture /= absl::StrFormat("%016x", plan.id);
  recording.folder = std::shared_ptr<PartFolder>(new PartFolder{capture / PartName(head.part())});
  for (const auto& [instance, process] : job.processes) {
    if (!process.ended()) recording.Enroll(process);
  }
  recording.SaveBy(options.now());
  return job.recordings.emplace_back(std::move(recording));
}

void ApplyRequest(const pb::StartRequest& request, HostTime began_at, JobState& job, Recording& recording) {
  AutomaticCaptureState& captures = job.captures;
  recording.keep_ns = request.keep_ns();
  recording.detach = request.detach();
  if (request.automatic().empty() && std::exchange(captures.sampling, std::nullopt)) captures.sampling_stopped = true;
  if (request.every_ns() != 0) {
    captures.sampling_stopped = false;
    captures.sampling = request;
    captures.latest_at = began_at;
  }
  if (request.automatic().empty()) return;
  recording.is_sample = request.every_ns() != 0;
  recording.automatic.emplace().set_recording(recording.id);
  recording.automatic->set_reason(request.automatic().substr(0, kMaxReasonBytes));
  captures.latest_at = began_at;
  ++captures.count;
}

void PostponeIfWorthwhile(const JobState& job, Recording& recording, HostTime now) {
  const StepsPassed passed = MostStepsPassed(job, recording);
  if (!recording.window.CanPostpone(passed.progress, passed.steps)) return;
  recording.window.postponed = recording.window.waiting = true;
  recording.window.last_step_at = now;
}

void AdvanceRecording(const NodeOptions& options, Job& job) {
  std::shared_ptr<PartFolder> replaced;
  {
    const LockedJob locked(job);
    replaced = SkipStepsByLedger(options, *locked);
    locked->EndRecordingIfDue(options.now());
  }
  if (replaced) DiscardRecording(options, job, *replaced);
  job.NotifyChange();
}

void CountRecordedSteps(const JobTable& jobs) {
  for (const auto& job : jobs.List()) {
    if (!jobs.options().count_steps || jobs.shutting_down()) return;
    const HostTime began_at = jobs.now();
    std::shared_ptr<PartFolder> folder;
    if (const LockedJob locked(*job); const Recording* running = locked->running()) {
      const StepWindow& window = running->window;
      const bool due = window.counting && !window.waiting && began_at >= window.next_count_at;
      if (due && running->IsActive(began_at)) folder = running->folder;
    }
    if (!folder) continue;
    const absl::StatusOr<StepCount> count = jobs.options().count_steps(folder->path);
    const LockedJob locked(*job);
    Recording* recording = locked->FindRecording(*folder);
    if (recording == nullptr) continue;
    const HostTime now = jobs.now();
    recording->window.next_count_at = now + std::max(kCountPeriodNs, kCountPauseFactor * (now - began_at));
    recording->window.problem = std::string(count.status().message());
    if (count.ok() && recording->IsActive(now) && !recording->stop_requested) {
      ApplyStepCount(jobs.options(), *count, *locked, *recording);
    }
  }
}

}  // namespace ndtrace
