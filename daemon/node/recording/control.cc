#include "daemon/node/recording/control.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "base/text.h"
#include "daemon/clock/probe_log.h"
#include "daemon/node/recording/files.h"
#include "daemon/store/download.h"

namespace ndtrace {
namespace {

// This counts from the recording's start. An agent's first recording loads CUPTI, which can take seconds.
constexpr int64_t kAnswerWaitNs = 5 * kSecond;
constexpr int64_t kHeartbeatsCeasedNs = kSecond;
constexpr int64_t kLeastSamplingNs = 5 * kSecond;
constexpr int64_t kProbeSaveNs = 2 * kSecond;

absl::Status ShuttingDown() { return absl::UnavailableError("the daemon is shutting down; try again when it is back"); }

RecordingLength LengthOf(const pb::StartRequest& request) {
  return {request.skip_steps(), request.steps(), request.duration_ns()};
}

absl::Status CheckStartRequest(const pb::StartRequest& request) {
  if (!pb::Level_IsValid(request.level()) || request.duration_ns() < 0 || request.duration_ns() > kMaxDuration) {
    return absl::InvalidArgumentError("the level or the duration is out of range");
  }
  const RecordingLength length = LengthOf(request);
  if (std::max(length.skip_steps, length.steps) > kMaxWindowSteps || (length.steps != 0 && length.duration_ns != 0)) {
    return absl::InvalidArgumentError("give a number of steps up to 1,000,000,000, or a duration, but not both");
  }
  if (request.keep_ns() != 0 &&
      (request.keep_ns() < kSecond || request.keep_ns() > kMaxDuration || length.in_steps())) {
    return absl::InvalidArgumentError("give --keep at least 1s, and no number of steps");
  }
  if (request.every_ns() != 0 && (request.every_ns() < kLeastSamplingNs || request.every_ns() > kMaxDuration ||
                                  length.steps == 0 || length.skip_steps != 0)) {
    return absl::InvalidArgumentError("give --every at least 5s, and --steps, but no --skip-steps");
  }
  return absl::OkStatus();
}

bool HasAnswered(const Recording& recording, const RecordedProcess& recorded) {
  return recorded.began || (recorded.prepared && recording.window.waiting);
}

// Why a process that was asked to record has not begun, where its agent has not said.
std::string WhyNotBegun(const TracedProcess& process, HostTime now) {
  if (now - process.last_batch_at > kHeartbeatsCeasedNs) return "it did not answer in time; it may be stopped or stuck";
  return "it did not begin in time: CUPTI is slow to start, or waits for a copy such as Tensor.tolist() to return";
}

pb::HostStart DescribeStart(const JobState& job, const Recording& recording, HostTime now) {
  pb::HostStart result;
  *result.mutable_job() = job.Summary(now);
  std::set<GlobalRank> recorded_ranks;
  for (const auto& [instance, recorded] : recording.processes) {
    if (recorded.entry.has_rank()) recorded_ranks.insert(GlobalRank{recorded.entry.rank()});
  }
  for (const auto& [instance, process] : job.processes) {
    if (process.is_launcher()) continue;
    const auto found = recording.processes.find(instance);
    pb::ProcessStatus status = job.Describe(process, now);
    if (found == recording.processes.end()) {
      // A helper process that has come and gone is not a missing rank.
      if (!process.rank || recorded_ranks.contains(*process.rank)) continue;
      status.set_problem(process.status.exiting() ? "it has exited" : "it has died");
    } else if (HasAnswered(recording, found->second)) {
      result.set_answered(result.answered() + 1);
      if (!process.status.problem().empty()) *result.add_limited() = std::move(status);
      continue;
    } else {
      status.set_problem(found->second.ManifestEntry().problem());
      if (status.problem().empty()) status.set_problem(WhyNotBegun(process, now));
      // Setting CUPTI up also waits for a blocking copy, and the agent says nothing of the recording until then.
      const bool will_begin = found->second.prepared || (!found->second.done && process.status.problem().empty());
      if (will_begin && now - process.last_batch_at <= kHeartbeatsCeasedNs) {
        result.set_answered(result.answered() + 1);
        *result.add_limited() = std::move(status);
        continue;
      }
    }
    *result.add_failed() = std::move(status);
  }
  SortByRank(*result.mutable_failed());
  SortByRank(*result.mutable_limited());
  return result;
}

// Calls `visit` with the job locked, and returns whether that recording is running.
bool VisitRunning(const JobTable& jobs, uint64_t id, const std::function<void(Recording&)>& visit) {
  return std::ranges::any_of(jobs.List(), [&](const auto& job) {
    const LockedJob locked(*job);
    const bool found = locked->is_recording() && locked->running()->id == id;
    if (found) visit(*locked->running());
    return found;
  });
}

}  // namespace

absl::StatusOr<pb::HostStart> RecordingControl::Start(const Caller& caller, const pb::StartRequest& request,
                                                      const RecordingPlan& plan) const {
  NDT_RETURN_IF_ERROR(CheckStartRequest(request));
  NDT_ASSIGN_OR_RETURN(const std::shared_ptr<Job> job, SelectJob(jobs_, caller, request.job()));
  NDT_RETURN_IF_ERROR(jobs_.options().check_disk());
  disk_.Sweep(job->id().uid);
  std::shared_ptr<PartFolder> folder;
  int64_t limit_ns = 0;
  {
    const LockedJob locked(*job);
    // A call comes twice if the relay that passed it on was lost before it could answer.
    const bool repeated = locked->is_recording() && locked->running()->id == plan.id;
    NDT_ASSIGN_OR_RETURN(const Recording* recording,
                         repeated ? locked->running() : OpenWhenIdle(locked, request, plan));
    folder = recording->folder;
    if (recording->head.stop_ns() != 0) limit_ns = recording->stop() - plan.begin;
  }
  absl::Status saved = SaveManifest(jobs_.options(), *job, *folder);
  if (saved.ok() && (request.keep_ns() != 0 || request.detach() || !request.automatic().empty())) {
    saved = SaveBesidePart(*folder, kRequestFile, request);
  }
  if (!saved.ok()) {
    DiscardRecording(jobs_.options(), *job, *folder);
    return absl::Status(saved.code(), absl::StrCat("the daemon cannot store a recording: ", saved.message()));
  }
  NDT_ASSIGN_OR_RETURN(pb::HostStart result, AwaitBeginning(LockedJob(*job), *folder, plan.begin + kAnswerWaitNs));
  result.set_host(jobs_.options().name);
  result.set_duration_ns(limit_ns);
  if (result.answered() == 0) DiscardRecording(jobs_.options(), *job, *folder);
  return result;
}

absl::StatusOr<Recording*> RecordingControl::OpenWhenIdle(const LockedJob& job, const pb::StartRequest& request,
                                                          const RecordingPlan& plan) const {
  // A recording whose time is up ends within a deadline.
  if (!jobs_.Await(job, [&] { return !job->running() || job->running()->IsActive(jobs_.now()); }))
    return ShuttingDown();
  const std::string name = QuotedJobName(job->id.name);
  if (job->is_recording()) {
    return absl::AlreadyExistsError(
        absl::StrCat("job ", name, " is already being recorded; end that with `ndtrace-cli stop`"));
  }
  if (request.every_ns() != 0 && !request.automatic().empty() && job->captures.sampling_stopped) {
    return absl::AlreadyExistsError("the sampling was stopped while this sample was on its way");
  }
  if (!job->alive()) {
    return absl::FailedPreconditionError(absl::StrCat(
        "job ", name, " has ended, so no rank can answer; `ndtrace-cli run` records a job from its start"));
  }
  if (const std::string shortage = disk_.budget().Shortage(job->id.uid); !shortage.empty()) {
    return absl::ResourceExhaustedError(
        absl::StrCat("there is no room for a recording, as ", shortage,
                     "; a recording makes way a minute after it was fetched, or else ten minutes after its end"));
  }
  Recording& recording = OpenRecording(jobs_.options(), *job, plan, request.level(), LengthOf(request));
  for (auto& [instance, recorded] : recording.processes) {
    recorded.repeated_at_request = job->processes.at(instance).ledger.progress.repeated;
  }
  ApplyRequest(request, jobs_.now(), *job, recording);
  if (request.keep_ns() != 0 && request.duration_ns() == 0) recording.StopAt({}, jobs_.now());
  if (recording.automatic) {
    recording.head.add_notes("This was recorded automatically: " + recording.automatic->reason() + ".");
  }
  if (request.keep_ns() != 0) recording.head.add_notes(kRollingNote + FormatDuration(request.keep_ns()) + ".");
  PostponeIfWorthwhile(*job, recording, jobs_.now());
  return &recording;
}

absl::StatusOr<pb::HostStart> RecordingControl::AwaitBeginning(const LockedJob& job, const PartFolder& folder,
                                                               HostTime deadline) const {
  const Recording* recording = nullptr;
  const auto answered = [&](const auto& each) { return HasAnswered(*recording, each.second) || each.second.done; };
  const bool waited = jobs_.Await(job, [&] {
    recording = job->FindRecording(folder);
    return recording == nullptr || std::ranges::all_of(recording->processes, answered) || jobs_.now() >= deadline;
  });
  if (!waited) return ShuttingDown();
  if (recording == nullptr) return absl::AbortedError("the recording was removed before it began; try again");
  pb::HostStart result = DescribeStart(*job, *recording, jobs_.now());
  if (result.answered() == 0 && !recording->automatic) job->captures.sampling.reset();
  return result;
}

absl::StatusOr<pb::HostStop> RecordingControl::Stop(const Caller& caller, const pb::JobSelector& selector,
                                                    HostTime stop, uint64_t id, bool sampling_goes_on) const {
  NDT_ASSIGN_OR_RETURN(const std::shared_ptr<Job> job, SelectJob(jobs_, caller, selector, pb::PeerFind::STOP, id));
  pb::HostStop result;
  result.set_host(jobs_.options().name);
  std::shared_ptr<PartFolder> folder;
  {
    const LockedJob locked(*job);
    NDT_ASSIGN_OR_RETURN(Recording* const recording, SelectRecording(jobs_.options(), *locked, id));
    folder = recording->folder;
    recording->stop_requested = true;
    if (!sampling_goes_on && std::exchange(locked->captures.sampling, std::nullopt)) {
      locked->captures.sampling_stopped = true;
    }
    if (recording->IsActive(stop)) recording->StopAt(stop, jobs_.now());
    const bool waited = jobs_.Await(locked, [&] {
      const Recording* found = locked->FindRecording(*folder);
      if (found != nullptr) result.set_recording(found->head.recording());
      return found == nullptr || found->ended();
    });
    if (!waited) return ShuttingDown();
    *result.mutable_job() = locked->Summary(jobs_.now());
  }
  // A fetch sends the manifest from memory.
  if (jobs_.options().check_disk().ok()) SaveManifest(jobs_.options(), *job, *folder).IgnoreError();
  return result;
}

absl::Status RecordingControl::Join(const Caller& caller, const pb::PeerJoin& request) const {
  const uint64_t id = request.own_recording();
  NDT_ASSIGN_OR_RETURN(const std::shared_ptr<Job> job, SelectJob(jobs_, caller, {}, pb::PeerFind::FETCH, id));
  std::shared_ptr<PartFolder> folder;
  {
    const LockedJob locked(*job);
    NDT_ASSIGN_OR_RETURN(Recording* const recording, SelectRecording(jobs_.options(), *locked, id));
    if (recording->head.has_roster()) return absl::OkStatus();
    recording->head.set_recording(request.recording());
    *recording->head.mutable_roster() = request.roster();
    recording->head.set_place(request.place());
    recording->SaveBy(jobs_.now());
    folder = recording->folder;
  }
  if (jobs_.options().check_disk().ok()) SaveManifest(jobs_.options(), *job, *folder).IgnoreError();
  return absl::OkStatus();
}

bool RecordingControl::IsRunning(uint64_t recording) const {
  return VisitRunning(jobs_, recording, [](Recording& /*running*/) {});
}

void RecordingControl::AddClockProbe(uint64_t recording, const pb::ClockExchange& exchange) const {
  VisitRunning(jobs_, recording, [&](Recording& running) {
    if (!running.head.has_probes()) return;
    pb::ClockProbes& probes = *running.head.mutable_probes();
    // A rolling recording drops old probes, or the bounded log would thin out until its window had none. After a pause
    // the window reaches further back, so nothing is dropped yet.
    const HostTime oldest = running.last_records_at - 2 * running.keep_ns;
    if (running.keep_ns != 0 && oldest > running.resumed_at) {
      auto& kept = *probes.mutable_exchanges();
      kept.erase(kept.begin(), std::ranges::find_if(kept, [&](const auto& each) { return each.sent_ns() >= oldest; }));
      if (kept.size() < kMaxExchanges / 4) probes.set_window_ns(probes.window_ns() / 2);
    }
    KeepFastest(exchange, probes);
    running.SaveBy(jobs_.now() + kProbeSaveNs);
  });
}

}  // namespace ndtrace
