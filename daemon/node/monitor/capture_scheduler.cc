#include "daemon/node/monitor/capture_scheduler.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/statistics.h"
#include "base/status.h"
#include "base/text.h"
#include "daemon/node/recording/files.h"

namespace ndtrace {
namespace {

// The pause after an attempt that made no recording.
constexpr int64_t kAttemptPauseNs = 60 * kSecond;

bool CapturedWithin(const JobState& job, int64_t interval_ns, HostTime now) {
  return job.captures.latest_at && now - *job.captures.latest_at < interval_ns;
}

}  // namespace

const TracedProcess* LowestSteppingRank(const JobState& job) {
  const auto order = [](const TracedProcess& process) { return process.rank.value_or(GlobalRank{INT32_MAX}); };
  const TracedProcess* chosen = nullptr;
  for (const auto& [instance, process] : job.processes) {
    if (process.ended() || process.ledger.progress.period == 0) continue;
    if (chosen == nullptr || order(process) < order(*chosen)) chosen = &process;
  }
  return chosen;
}

CaptureScheduler::History& CaptureScheduler::HistoryOf(const std::shared_ptr<Job>& job, const JobState& state) {
  History& history = histories_[job];
  // After a capture the slower steps become the usual ones, so that one slowdown makes one recording.
  if (std::exchange(history.captures, state.captures.count) != state.captures.count) history.detector = {};
  return history;
}

std::vector<CaptureScheduler::DueCapture> CaptureScheduler::FindSlowedJobs() {
  const AutomaticOptions& automatic = jobs_.options().automatic;
  std::vector<DueCapture> due;
  const absl::MutexLock lock(&mutex_);
  std::erase_if(histories_, [](const auto& each) { return each.first.expired(); });
  if (automatic.threshold == 0 || jobs_.shutting_down()) return due;
  for (const auto& job : jobs_.List()) {
    const LockedJob locked(*job);
    const HostTime now = jobs_.now();
    History& history = HistoryOf(job, *locked);
    const TracedProcess* process = LowestSteppingRank(*locked);
    // Recording slows a job a little.
    if (process == nullptr || locked->is_recording()) {
      history.detector.Pause();
      history.slowed_at.reset();
      continue;
    }
    if (std::exchange(history.instance, process->instance) != process->instance) history.detector = {};
    history.detector.Observe(process->ledger.progress);
    const std::optional<Slowdown> slowdown = history.detector.Check(automatic.threshold);
    if (!slowdown || CapturedWithin(*locked, automatic.interval_ns, now) || now < history.retry_at) {
      history.slowed_at.reset();
      continue;
    }
    if (!history.slowed_at) history.slowed_at = now;
    if (now - *history.slowed_at < locked->BackoffNs()) continue;
    history.retry_at = now + std::min(kAttemptPauseNs, automatic.interval_ns);
    pb::StartRequest& request = due.emplace_back(DueCapture{.step_ns = slowdown->recent_ns}).request;
    *request.mutable_job() = SelectorOf(job->id());
    request.set_steps(automatic.steps);
    request.set_detach(automatic.detach);
    request.set_automatic(
        absl::StrCat("step time rose by ", FormatShare(Share(slowdown->recent_ns, slowdown->usual_ns) - 1), ", from ",
                     FormatDuration(slowdown->usual_ns), " to ", FormatDuration(slowdown->recent_ns)));
  }
  return due;
}

std::vector<CaptureScheduler::DueCapture> CaptureScheduler::FindDueSamples() {
  std::vector<DueCapture> due;
  const absl::MutexLock lock(&mutex_);
  for (const auto& job : jobs_.List()) {
    const LockedJob locked(*job);
    const std::optional<pb::StartRequest>& sampling = locked->captures.sampling;
    if (jobs_.shutting_down() || !sampling || !locked->alive() || locked->is_recording()) continue;
    const HostTime now = jobs_.now();
    History& history = HistoryOf(job, *locked);
    if (now < history.retry_at || CapturedWithin(*locked, sampling->every_ns() + locked->BackoffNs(), now)) continue;
    history.retry_at = now + sampling->every_ns() / 2;
    due.push_back({*sampling, locked->StepNs()});
    due.back().request.set_automatic("a sample is due every " + FormatDuration(sampling->every_ns()));
  }
  return due;
}

absl::Status CaptureScheduler::ReserveCapture(const Caller& caller, const pb::PeerClaim& claim) const {
  NDT_ASSIGN_OR_RETURN(const std::shared_ptr<Job> job, SelectJob(jobs_, caller, claim.job()));
  const LockedJob locked(*job);
  if (CapturedWithin(*locked, claim.interval_ns(), jobs_.now())) {
    return absl::AlreadyExistsError(absl::StrCat("an automatic capture was begun ",
                                                 FormatDuration(jobs_.now() - *locked->captures.latest_at), " ago"));
  }
  locked->captures.latest_at = jobs_.now();
  return absl::OkStatus();
}

void CaptureScheduler::SaveOutcome(const pb::AutomaticCapture& outcome) {
  ++(outcome.problem().empty() ? reports_kept_ : reports_failed_);
  const auto job = SelectJob(jobs_, {.admin = true}, {}, pb::PeerFind::FETCH, outcome.recording());
  if (!job.ok()) return;
  std::shared_ptr<PartFolder> folder;
  {
    const LockedJob locked(**job);
    Recording* recording = SelectRecording(jobs_.options(), *locked, outcome.recording()).value_or(nullptr);
    if (recording == nullptr || !recording->automatic) return;
    recording->automatic->MergeFrom(outcome);
    recording->disk_bytes_exact = false;
    folder = recording->folder;
  }
  SaveBesidePart(*folder, kOutcomeFile, outcome).IgnoreError();  // The log has it too.
}

std::optional<int64_t> CaptureScheduler::UsualStepNs(const std::shared_ptr<Job>& job) {
  const absl::MutexLock lock(&mutex_);
  return HistoryOf(job, *LockedJob(*job)).detector.Usual();
}

}  // namespace ndtrace
