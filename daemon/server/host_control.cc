// Host's side towards users.

#include <algorithm>
#include <set>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "base/status.h"
#include "base/text.h"
#include "daemon/server/download.h"
#include "daemon/server/host.h"
#include "daemon/store/block_file.h"
#include "daemon/store/capture.h"

namespace ndtrace {
namespace {

// From the recording's start. An agent's first recording loads CUPTI, which can take seconds.
constexpr int64_t kAnswerWaitNs = 5 * kSecond;
constexpr int64_t kLeastSamplingNs = 5 * kSecond;
constexpr size_t kJobsNamedInErrors = 8;

using JobList = std::vector<std::shared_ptr<Job>>;

bool MaySee(const Caller& caller, const Job& job) { return caller.admin || caller.uid == job.uid; }

std::string Quoted(const std::string& name) { return absl::StrCat("'", Printable(name.substr(0, 100)), "'"); }

absl::Status ShuttingDown() { return absl::UnavailableError("the daemon is shutting down; try again when it is back"); }

// Narrows `jobs` to those that pass, unless none does.
template <typename Predicate>
void Prefer(JobList& jobs, Predicate passes) {
  const auto fails = [&](const std::shared_ptr<Job>& job) { return !passes(*job); };
  if (!std::all_of(jobs.begin(), jobs.end(), fails)) std::erase_if(jobs, fails);
}

void SortByRank(google::protobuf::RepeatedPtrField<pb::ProcessStatus>& processes) {
  std::sort(processes.pointer_begin(), processes.pointer_end(), [](const auto* a, const auto* b) {
    return std::tuple(!a->has_rank(), a->rank(), a->pid()) < std::tuple(!b->has_rank(), b->rank(), b->pid());
  });
}

// A segment that is still growing is sent up to its last whole block, so that it does not look cut off.
uint64_t BytesToSend(const std::filesystem::path& segment, bool growing) {
  std::error_code error;
  const uint64_t size = std::filesystem::file_size(segment, error);
  if (error) return 0;
  if (!growing) return size;
  const absl::StatusOr<BlockReader> reader = BlockReader::Open(segment);
  if (!reader.ok() || reader->blocks().empty()) return 0;
  return reader->blocks().back().offset + reader->blocks().back().stored_bytes;
}

absl::Status ListFiles(const std::filesystem::path& folder, const pb::FetchRequest& request, PartFiles& result) {
  const std::set<int> ranks(request.ranks().begin(), request.ranks().end());
  Part part{.folder = folder, .manifest = result.head.manifest()};
  // A disk too full for the folder still leaves the manifest in memory, with the losses.
  part.processes = ListProcesses(folder).value_or(std::vector<ProcessFiles>());
  const bool digested = result.head.digest_problem().empty();
  bool any_wanted = false;
  for (const ProcessFiles& files : part.processes) {
    const pb::ProcessEntry& entry = part.Entry(files.instance);
    pb::FileHead head;
    head.set_instance(files.instance);
    if (digested && !files.digest.empty()) result.files.push_back({head, files.digest});
    // The rank of a process without one is inferred only when the capture is read, so it may be any that was asked for.
    const bool wanted = ranks.empty() || !entry.has_rank() || ranks.contains(entry.rank());
    any_wanted |= wanted;
    if (digested && (!wanted || request.digests_only())) continue;
    for (const std::filesystem::path& segment : files.segments) {
      uint32_t number = 0;
      if (!absl::SimpleAtoi(segment.stem().extension().string().substr(1), &number)) continue;
      head.set_segment(number);
      head.set_bytes(BytesToSend(segment, !entry.finished() && &segment == &files.segments.back()));
      if (head.bytes() > 0) result.files.push_back({head, segment});
    }
  }
  if (ranks.empty() || any_wanted || part.manifest.roster().entries_size() > 1) return absl::OkStatus();
  std::vector<int> held;
  for (const ProcessFiles& files : part.processes) held.push_back(part.Entry(files.instance).rank());
  return absl::NotFoundError(absl::StrCat("the recording has none of those ranks; it has ",
                                          held.empty() ? "none at all" : FormatNumberList(held)));
}

}  // namespace

absl::StatusOr<std::shared_ptr<Job>> Host::Select(const Caller& caller, const pb::JobSelector& selector,
                                                  Purpose purpose) {
  JobList jobs = jobs_;
  std::erase_if(jobs, [&](const std::shared_ptr<Job>& job) {
    return !MaySee(caller, *job) || (selector.has_name() && job->name != selector.name()) ||
           (selector.has_uid() && job->uid != selector.uid()) ||
           (selector.has_attempt() && job->attempt != selector.attempt());
  });
  if (jobs.empty()) {
    return absl::NotFoundError(absl::StrCat(
        "you have no job ", selector.has_name() ? absl::StrCat("named ", Quoted(selector.name()), " ") : "",
        selector.has_attempt() || selector.has_uid() ? "of that attempt or user " : "", "on ", Printable(options_.name),
        "; `ndtrace-cli jobs` lists them. A job appears at its first CUDA call if CUDA_INJECTION64_PATH names "
        "libagent.so"));
  }
  Prefer(jobs, [&](const Job& job) { return job.uid == caller.uid; });
  Prefer(jobs, [](const Job& job) { return !job.is_launcher(); });
  if (purpose != Purpose::kInspect) Prefer(jobs, [](const Job& job) { return !job.recordings.empty(); });
  if (purpose == Purpose::kStop) Prefer(jobs, [](const Job& job) { return job.running() != nullptr; });
  if (!selector.has_name() || purpose == Purpose::kInspect) Prefer(jobs, [](const Job& job) { return job.alive(); });

  std::set<std::pair<std::string, uid_t>> distinct;
  for (const auto& job : jobs) distinct.emplace(job->name, job->uid);
  if (distinct.size() > 1) {
    std::vector<std::string> names;
    for (const auto& [name, uid] : distinct) {
      if (names.size() == kJobsNamedInErrors) break;
      names.push_back(uid == caller.uid ? Quoted(name) : absl::StrCat(Quoted(name), " of uid ", uid));
    }
    return absl::FailedPreconditionError(absl::StrCat(
        "there are ", distinct.size(), " jobs (", absl::StrJoin(names, ", "),
        names.size() < distinct.size() ? ", ..." : "", "); choose one with ", selector.has_name() ? "--uid" : "--job"));
  }
  std::shared_ptr<Job> job =
      *std::max_element(jobs.begin(), jobs.end(), [](const auto& a, const auto& b) { return a->attempt < b->attempt; });
  if (purpose != Purpose::kInspect && job->recordings.empty()) {
    return absl::FailedPreconditionError(
        absl::StrCat("job ", Quoted(job->name), " has no recording; begin one with `ndtrace-cli start`"));
  }
  return job;
}

pb::HostJobs Host::Jobs(const Caller& caller) {
  pb::HostJobs result;
  result.set_host(options_.name);
  const Lock lock(mutex_);
  for (const auto& job : jobs_) {
    if (MaySee(caller, *job) && !job->is_launcher()) *result.add_jobs() = job->Summary(now());
  }
  return result;
}

absl::StatusOr<Host::Held> Host::SelectRecording(const Caller& caller, const pb::JobSelector& selector, Purpose purpose,
                                                 uint64_t id) {
  if (id == 0) {
    NDT_ASSIGN_OR_RETURN(const std::shared_ptr<Job> job, Select(caller, selector, purpose));
    return Held{job, job->DefaultRecording()};
  }
  for (const auto& job : jobs_) {
    if (!MaySee(caller, *job) || (selector.has_name() && selector.name() != job->name)) continue;
    for (const auto& recording : job->recordings) {
      if (recording->head.recording() == id) return Held{job, recording};
    }
  }
  return absl::NotFoundError(absl::StrFormat("%s holds no recording %016x of that job", Printable(options_.name), id));
}

pb::HostStatus Host::StatusOf(const Job& job) const {
  pb::HostStatus result;
  result.set_host(options_.name);
  *result.mutable_job() = job.Summary(now());
  for (const auto& [instance, process] : job.processes) {
    if (!process->is_launcher()) *result.add_processes() = job.Describe(*process, now());
  }
  SortByRank(*result.mutable_processes());
  return result;
}

absl::StatusOr<pb::HostStatus> Host::Status(const Caller& caller, const pb::JobSelector& selector) {
  const Lock lock(mutex_);
  NDT_ASSIGN_OR_RETURN(const std::shared_ptr<Job> job, Select(caller, selector, Purpose::kInspect));
  return StatusOf(*job);
}

absl::StatusOr<pb::HostFound> Host::Find(const Caller& caller, const pb::PeerFind& request) {
  const Lock lock(mutex_);
  const Purpose purpose = request.purpose() == pb::PeerFind::STOP ? Purpose::kStop : Purpose::kFetch;
  absl::StatusOr<Held> held = SelectRecording(caller, request.job(), purpose, request.recording());
  if (!held.ok() && request.recording() != 0) {
    if (!request.job().has_name()) return held.status();
    held = SelectRecording(caller, request.job(), purpose, 0);
  }
  // Another host may hold a recording of a job that has none here.
  if (!held.ok() || request.purpose() == pb::PeerFind::INSPECT) {
    NDT_ASSIGN_OR_RETURN(const std::shared_ptr<Job> job, Select(caller, request.job(), Purpose::kInspect));
    if (request.purpose() != pb::PeerFind::INSPECT && !job->recordings.empty()) return held.status();
    held = Held{job, job->recordings.empty() ? nullptr : job->recordings.back()};
  }
  pb::HostFound result;
  *result.mutable_status() = StatusOf(*held->job);
  for (const auto& [instance, process] : held->job->processes) {
    if (request.with_roster() && !process->scheduler_hosts.empty())
      result.set_scheduler_hosts(process->scheduler_hosts);
  }
  result.set_sampling_stopped(held->job->watch.sampling_stopped);
  if (!held->recording) return result;
  const pb::Manifest& head = held->recording->head;
  result.set_recording(head.recording());
  result.set_automatic(held->recording->automatic.has_value());
  result.set_stop_asked(held->recording->stop_asked);
  result.set_running(held->recording->Wanted(now()) && !result.stop_asked());
  // By this host's wall clock alone, which outlasts a reboot.
  result.set_age_ns(absl::GetCurrentTimeNanos() - head.begin_ns() - head.host_to_wall_ns());
  result.set_members(held->recording->members.size());
  if (head.has_roster()) result.set_place(head.place());
  if (request.with_roster()) *result.mutable_roster() = head.roster();
  return result;
}

absl::Status Host::Join(const Caller& caller, const pb::PeerJoin& request) {
  Lock lock(mutex_);
  NDT_ASSIGN_OR_RETURN(const Held held, SelectRecording(caller, {}, Purpose::kFetch, request.own_recording()));
  pb::Manifest& head = held.recording->head;
  if (head.has_roster()) return absl::OkStatus();
  head.set_recording(request.recording());
  *head.mutable_roster() = request.roster();
  head.set_place(request.place());
  held.recording->SaveBy(now());
  lock.unlock();
  Save(*held.recording).IgnoreError();
  return absl::OkStatus();
}

absl::StatusOr<pb::HostStart> Host::Start(const Caller& caller, const pb::StartRequest& request,
                                          const RecordingPlan& plan) {
  if (!pb::Level_IsValid(request.level()) || request.duration_ns() < 0 || request.duration_ns() > kMaxDuration) {
    return absl::InvalidArgumentError("the level or the duration is out of range");
  }
  const RecordingLength length{request.skip_steps(), request.steps(), request.duration_ns()};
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
  Lock lock(mutex_);
  NDT_ASSIGN_OR_RETURN(const std::shared_ptr<Job> job, Select(caller, request.job(), Purpose::kInspect));
  lock.unlock();
  KeepDisk(job->uid);
  lock.lock();
  // A recording whose time is up ends within a deadline.
  if (!Await(lock, *job, [&] { return !job->running() || job->running()->Wanted(now()); })) return ShuttingDown();
  if (job->running()) {
    return absl::AlreadyExistsError(
        absl::StrCat("job ", Quoted(job->name), " is already being recorded; end that with `ndtrace-cli stop`"));
  }
  if (!job->alive()) {
    return absl::FailedPreconditionError(
        absl::StrCat("job ", Quoted(job->name),
                     " has ended, so no rank can answer; `ndtrace-cli run` records a job from its start"));
  }
  if (const std::string shortage = disk_.Shortage(job->uid); !shortage.empty()) {
    return absl::ResourceExhaustedError(
        absl::StrCat("there is no room for a recording, as ", shortage,
                     "; a recording makes way a minute after it was fetched, or else ten minutes after its end"));
  }
  const std::shared_ptr<Recording> recording = Open(*job, plan, request.level(), length);
  for (auto& [instance, member] : recording->members) {
    member.repeated_at_request = job->processes.at(instance)->pace.repeated;
  }
  TakeRequest(*job, *recording, request, 0);
  if (request.keep_ns() != 0 && length.duration_ns == 0) {
    recording->head.set_stop_ns(0);
    recording->head.set_default_limit(false);
  }
  if (recording->automatic) {
    recording->head.add_notes("This was recorded automatically: " + recording->automatic->reason() + ".");
  }
  if (request.keep_ns() != 0) {
    recording->head.add_notes(kRollingNote + FormatDuration(request.keep_ns()) + ".");
  }
  Postpone(*job, *recording);
  const int64_t limit_ns = recording->head.stop_ns() == 0 ? 0 : recording->head.stop_ns() - plan.begin_ns;
  lock.unlock();
  absl::Status saved = Save(*recording);
  if (saved.ok()) saved = SaveRequest(*recording, request);
  if (!saved.ok()) {
    Discard(*job, recording);
    return absl::Status(saved.code(), absl::StrCat("the daemon cannot store a recording: ", saved.message()));
  }

  lock.lock();
  const auto answered = [&](const Member& member) {
    return member.answered || (member.prepared && recording->window.waiting);
  };
  const auto all_answered = [&] {
    return std::all_of(recording->members.begin(), recording->members.end(),
                       [&](const auto& each) { return answered(each.second) || each.second.settled; });
  };
  if (!Await(lock, *job, [&] { return all_answered() || now() >= plan.begin_ns + kAnswerWaitNs; })) {
    return ShuttingDown();
  }
  pb::HostStart result;
  result.set_host(options_.name);
  *result.mutable_job() = job->Summary(now());
  result.set_duration_ns(limit_ns);
  std::set<int> recorded;
  for (const auto& [instance, member] : recording->members) {
    if (member.entry.has_rank()) recorded.insert(member.entry.rank());
  }
  for (const auto& [instance, process] : job->processes) {
    if (process->is_launcher()) continue;
    const auto found = recording->members.find(instance);
    pb::ProcessStatus status = job->Describe(*process, now());
    if (found == recording->members.end()) {
      // A helper process that has come and gone is no missing rank.
      if (!process->rank || recorded.contains(*process->rank)) continue;
      status.set_problem(process->status.exiting() ? "it has exited" : "it has died");
    } else if (answered(found->second)) {
      result.set_answered(result.answered() + 1);
      if (!process->status.problem().empty()) *result.add_limited() = std::move(status);
      continue;
    } else {
      status.set_problem(found->second.Entry().problem());
      if (status.problem().empty()) status.set_problem("it did not answer in time; it may be stopped or stuck");
    }
    *result.add_failed() = std::move(status);
  }
  SortByRank(*result.mutable_failed());
  SortByRank(*result.mutable_limited());
  if (result.answered() == 0 && !recording->automatic) job->watch.sampling.reset();
  lock.unlock();
  if (result.answered() == 0) Discard(*job, recording);
  return result;
}

absl::StatusOr<pb::HostStop> Host::Stop(const Caller& caller, const pb::JobSelector& selector, int64_t stop_ns,
                                        uint64_t id, bool sampling_goes_on) {
  Lock lock(mutex_);
  NDT_ASSIGN_OR_RETURN(const Held held, SelectRecording(caller, selector, Purpose::kStop, id));
  const std::shared_ptr<Job>& job = held.job;
  const std::shared_ptr<Recording>& recording = held.recording;
  recording->stop_asked = true;
  if (!sampling_goes_on && std::exchange(job->watch.sampling, std::nullopt)) job->watch.sampling_stopped = true;
  if (recording->Wanted(stop_ns)) {
    recording->head.set_stop_ns(stop_ns);
    recording->head.set_default_limit(false);
    recording->SaveBy(now());
  }
  if (!Await(lock, *job, [&] { return recording->ended() || recording->discarded; })) return ShuttingDown();
  pb::HostStop result;
  result.set_host(options_.name);
  *result.mutable_job() = job->Summary(now());
  result.set_recording(recording->head.recording());
  lock.unlock();
  Save(*recording).IgnoreError();  // Fetch sends the manifest from memory.
  return result;
}

absl::StatusOr<PartFiles> Host::Fetch(const Caller& caller, const pb::FetchRequest& request) {
  Lock lock(mutex_);
  NDT_ASSIGN_OR_RETURN(const Held held, SelectRecording(caller, request.job(), Purpose::kFetch, request.recording()));
  const std::shared_ptr<Recording>& recording = held.recording;
  // Taken before the files are listed, so that its totals never count records that the files lack yet.
  PartFiles result;
  *result.head.mutable_manifest() = recording->Manifest();
  recording->collected |= recording->ended();
  recording->fetched_ns = now();
  lock.unlock();

  const Lock digesting(recording->digest_mutex);
  Save(*recording).IgnoreError();
  if (recording->keep_ns != 0) {
    NDT_ASSIGN_OR_RETURN(result.snapshot, Snapshot(*recording, result.head.manifest()));
  }
  const std::filesystem::path& part = result.snapshot ? *result.snapshot : recording->part;
  const absl::Status status = options_.write_digests ? options_.write_digests(part) : absl::OkStatus();
  if (!status.ok()) {
    result.head.set_digest_problem(status.message().empty() ? "no reason given" : absl::StrCat(status.message()));
  }
  NDT_RETURN_IF_ERROR(ListFiles(part, request, result));
  lock.lock();
  recording->fetched_ns = now();
  recording->measured = false;
  return result;
}

}  // namespace ndtrace
