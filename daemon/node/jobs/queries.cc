#include "daemon/node/jobs/queries.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/status.h"
#include "base/text.h"

namespace ndtrace {
namespace {

constexpr size_t kJobsNamedInErrors = 8;

bool MaySee(const Caller& caller, const Job& job) { return caller.admin || caller.uid == job.id().uid; }

// Narrows `jobs` to those that pass, unless none does.
void Prefer(JobList& jobs, const std::function<bool(const JobState&)>& passes) {
  JobList passed = jobs;
  std::erase_if(passed, [&](const auto& job) { return !passes(*LockedJob(*job)); });
  if (!passed.empty()) jobs = std::move(passed);
}

absl::Status NoSuchRecording(const NodeOptions& options, uint64_t id) {
  return absl::NotFoundError(absl::StrFormat("%s holds no recording %016x of that job", Printable(options.name), id));
}

absl::Status RequireOneJob(const JobList& jobs, const Caller& caller, const pb::JobSelector& selector) {
  std::set<std::pair<std::string, uid_t>> distinct;
  for (const auto& job : jobs) distinct.emplace(job->id().name, job->id().uid);
  if (distinct.size() == 1) return absl::OkStatus();
  std::vector<std::string> names;
  for (const auto& [name, uid] : distinct) {
    if (names.size() == kJobsNamedInErrors) break;
    names.push_back(absl::StrCat(QuotedJobName(name), uid == caller.uid ? "" : absl::StrCat(" of uid ", uid)));
  }
  return absl::FailedPreconditionError(absl::StrCat(
      "there are ", distinct.size(), " jobs (", absl::StrJoin(names, ", "),
      names.size() < distinct.size() ? ", ..." : "", "); choose one with ", selector.has_name() ? "--uid" : "--job"));
}

pb::HostFound DescribeFound(const NodeOptions& options, const JobState& job, const Recording* recording,
                            bool with_roster) {
  pb::HostFound result;
  *result.mutable_status() = StatusOf(options, job);
  for (const auto& [instance, process] : job.processes) {
    if (with_roster && !process.scheduler_hosts.empty()) result.set_scheduler_hosts(process.scheduler_hosts);
  }
  result.set_takes_roster_piece(true);
  result.set_sampling_stopped(job.captures.sampling_stopped);
  if (recording == nullptr) return result;
  result.set_recording(recording->head.recording());
  result.set_automatic(recording->automatic.has_value());
  result.set_stop_asked(recording->stop_requested);
  result.set_running(recording->IsActive(options.now()) && !recording->stop_requested);
  result.set_age_ns(recording->AgeNs());
  result.set_members(recording->processes.size());
  if (recording->head.has_roster()) result.set_place(recording->head.place());
  if (with_roster) *result.mutable_roster() = recording->head.roster();
  return result;
}

absl::StatusOr<pb::HostFound> FindRecordingOnHost(const JobTable& jobs, const Caller& caller,
                                                  const pb::PeerFind& request, uint64_t id) {
  const auto purpose = request.purpose() == pb::PeerFind::STOP ? pb::PeerFind::STOP : pb::PeerFind::FETCH;
  NDT_ASSIGN_OR_RETURN(const std::shared_ptr<Job> job, SelectJob(jobs, caller, request.job(), purpose, id));
  const LockedJob locked(*job);
  NDT_ASSIGN_OR_RETURN(const Recording* recording, SelectRecording(jobs.options(), *locked, id));
  return DescribeFound(jobs.options(), *locked, recording, request.with_roster());
}

}  // namespace

pb::JobSelector SelectorOf(const JobId& id) {
  pb::JobSelector selector;
  selector.set_name(id.name);
  selector.set_uid(id.uid);
  return selector;
}

std::string QuotedJobName(const std::string& name) { return absl::StrCat("'", Printable(name.substr(0, 100)), "'"); }

void SortByRank(google::protobuf::RepeatedPtrField<pb::ProcessStatus>& processes) {
  std::sort(processes.pointer_begin(), processes.pointer_end(), [](const auto* a, const auto* b) {
    return std::tuple(!a->has_rank(), a->rank(), a->pid()) < std::tuple(!b->has_rank(), b->rank(), b->pid());
  });
}

absl::StatusOr<std::shared_ptr<Job>> SelectJob(const JobTable& table, const Caller& caller,
                                               const pb::JobSelector& selector, pb::PeerFind::Purpose purpose,
                                               uint64_t recording) {
  JobList jobs = table.List();
  std::erase_if(jobs, [&](const auto& job) {
    return !MaySee(caller, *job) || (selector.has_name() && job->id().name != selector.name());
  });
  if (recording != 0) {
    for (const auto& job : jobs) {
      if (SelectRecording(table.options(), *LockedJob(*job), recording).ok()) return job;
    }
    return NoSuchRecording(table.options(), recording);
  }
  std::erase_if(jobs, [&](const auto& job) {
    return (selector.has_uid() && job->id().uid != selector.uid()) ||
           (selector.has_attempt() && job->id().attempt != selector.attempt());
  });
  if (jobs.empty()) {
    return absl::NotFoundError(absl::StrCat(
        "you have no job ", selector.has_name() ? absl::StrCat("named ", QuotedJobName(selector.name()), " ") : "",
        selector.has_attempt() || selector.has_uid() ? "of that attempt or user " : "", "on ",
        Printable(table.options().name),
        "; `ndtrace-cli jobs` lists them. A job appears at its first CUDA call if CUDA_INJECTION64_PATH names "
        "libagent.so"));
  }
  Prefer(jobs, [&](const JobState& job) { return job.id.uid == caller.uid; });
  Prefer(jobs, std::not_fn(&JobState::is_launcher));
  if (purpose != pb::PeerFind::INSPECT) Prefer(jobs, [](const JobState& job) { return !job.recordings.empty(); });
  if (purpose == pb::PeerFind::STOP) Prefer(jobs, &JobState::is_recording);
  if (!selector.has_name() || purpose == pb::PeerFind::INSPECT) Prefer(jobs, &JobState::alive);
  NDT_RETURN_IF_ERROR(RequireOneJob(jobs, caller, selector));
  return std::ranges::max(jobs, {}, [](const auto& job) { return job->id().attempt; });
}

absl::StatusOr<Recording*> SelectRecording(const NodeOptions& options, JobState& job, uint64_t id) {
  std::vector<Recording>& all = job.recordings;
  if (id != 0) {
    const auto found = std::ranges::find(all, id, [](const Recording& each) { return each.head.recording(); });
    if (found == all.end()) return NoSuchRecording(options, id);
    return &*found;
  }
  if (all.empty()) {
    return absl::FailedPreconditionError(
        absl::StrCat("job ", QuotedJobName(job.id.name), " has no recording; begin one with `ndtrace-cli start`"));
  }
  const auto own = std::find_if(all.rbegin(), all.rend(), [](const Recording& each) { return !each.automatic; });
  return !job.captures.sampling && own != all.rend() && !own->fetched_after_end ? &*own : &all.back();
}

pb::HostJobs ListJobs(const JobTable& jobs, const Caller& caller) {
  pb::HostJobs result;
  result.set_host(jobs.options().name);
  for (const auto& job : jobs.List()) {
    if (!MaySee(caller, *job)) continue;
    if (const LockedJob locked(*job); !locked->is_launcher()) *result.add_jobs() = locked->Summary(jobs.now());
  }
  return result;
}

pb::HostStatus StatusOf(const NodeOptions& options, const JobState& job) {
  pb::HostStatus result;
  result.set_host(options.name);
  *result.mutable_job() = job.Summary(options.now());
  for (const auto& [instance, process] : job.processes) {
    if (!process.is_launcher()) *result.add_processes() = job.Describe(process, options.now());
  }
  SortByRank(*result.mutable_processes());
  return result;
}

absl::StatusOr<pb::HostFound> FindOnHost(const JobTable& jobs, const Caller& caller, const pb::PeerFind& request) {
  const bool inspecting = request.purpose() == pb::PeerFind::INSPECT;
  absl::StatusOr<pb::HostFound> found;
  if (request.recording() != 0) {
    found = FindRecordingOnHost(jobs, caller, request, request.recording());
    if (!found.ok() && !request.job().has_name()) return found;
  }
  if (!found.ok() && !inspecting) found = FindRecordingOnHost(jobs, caller, request, 0);
  if (found.ok() && !inspecting) return found;
  // The job is described even without a recording, since another host may hold one.
  NDT_ASSIGN_OR_RETURN(const std::shared_ptr<Job> job, SelectJob(jobs, caller, request.job()));
  const LockedJob locked(*job);
  if (locked->recordings.empty()) return DescribeFound(jobs.options(), *locked, nullptr, request.with_roster());
  return inspecting ? DescribeFound(jobs.options(), *locked, &locked->recordings.back(), request.with_roster()) : found;
}

}  // namespace ndtrace
