#include "daemon/cluster/automatic_capture.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/status.h"
#include "base/text.h"
#include "daemon/cluster/job_events.h"
#include "daemon/node/recording/files.h"
#include "daemon/node/worker.h"
#include "daemon/store/download.h"

namespace ndtrace {
namespace {

// If a job's kernels show no steps, its capture ends after this long plus kCaptureSlack times what the steps should
// take.
constexpr int64_t kCaptureGraceNs = 30 * kSecond;
constexpr double kCaptureSlack = 3;
constexpr int64_t kAskHostsEveryNs = kSecond;

}  // namespace

std::string JobInLog(const pb::JobSelector& job) {
  return absl::StrCat("job '", job.name().substr(0, 100), "' of uid ", job.uid());
}

void AutomaticCapture::Poll() {
  const auto& log = node_.jobs.options().log;
  for (const auto& [request, step_ns] : node_.captures.FindSlowedJobs()) {
    const absl::Status status = Begin(request, step_ns);
    if (status.ok()) continue;
    log(absl::StrCat(JobInLog(request.job()), " has slowed, but is not recorded: ", status.message()));
  }
  for (const auto& [request, step_ns] : node_.captures.FindDueSamples()) {
    const absl::Status status = Begin(request, step_ns);
    if (status.ok() || absl::IsAlreadyExists(status)) continue;
    log(absl::StrCat(JobInLog(request.job()), " is not sampled: ", status.message()));
  }
  for (auto it = running_.begin(); it != running_.end();) {
    const bool ended = HasEnded(*it);
    if (ended) Finish(*it);
    it = ended ? running_.erase(it) : it + 1;
  }
}

absl::Status AutomaticCapture::Begin(const pb::StartRequest& request, int64_t step_ns) {
  NDT_ASSIGN_OR_RETURN(const pb::StartReply reply, AsOwnerOf(request.job()).Start(request));
  if (std::ranges::all_of(reply.hosts(), [](const pb::HostStart& host) { return host.answered() == 0; })) {
    return absl::UnavailableError("no rank began to record; `ndtrace-cli status` shows why");
  }
  node_.jobs.options().log(absl::StrFormat("%s: %s; recording %s as %016x", JobInLog(request.job()),
                                           request.automatic(), Plural(request.steps(), "step"), reply.recording()));
  const int64_t steps_ns = std::min<double>(kCaptureSlack * request.steps() * step_ns, kMaxDuration);
  running_.push_back({request.job(), reply.recording(), {}, node_.jobs.now() + kCaptureGraceNs + steps_ns});
  return absl::OkStatus();
}

bool AutomaticCapture::HasEnded(Running& running) {
  const HostTime now = node_.jobs.now();
  const bool overdue = now >= running.deadline;
  if (!overdue && (now < running.ask_hosts_at || node_.recordings.IsRunning(running.recording))) return false;
  running.ask_hosts_at = now + kAskHostsEveryNs;
  // If no host can be asked, the fetch says why.
  return AsOwnerOf(running.job).StopIfComplete(running.job, running.recording, overdue).value_or(true);
}

absl::StatusOr<std::string> AutomaticCapture::FetchAndReport(const Running& running,
                                                             const std::filesystem::path& folder) {
  pb::FetchRequest request;
  *request.mutable_job() = running.job;
  request.set_recording(running.recording);
  request.set_digests_only(true);
  request.set_counters(true);
  Download download(folder);
  absl::Status stored;
  const absl::Status fetched = AsOwnerOf(running.job).Fetch(request, [&](pb::FetchChunk& chunk) {
    if (stored.ok()) stored = download.Add(chunk);
    return stored.ok();
  });
  NDT_RETURN_IF_ERROR(stored);
  NDT_RETURN_IF_ERROR(fetched);
  NDT_RETURN_IF_ERROR(download.Finish());
  return node_.jobs.options().write_report(folder);
}

void AutomaticCapture::Finish(const Running& running) {
  const std::filesystem::path folder = ReportFolder(node_.jobs.options(), running.recording);
  const absl::StatusOr<std::string> verdict = FetchAndReport(running, folder);
  pb::AutomaticCapture outcome;
  outcome.set_recording(running.recording);
  if (verdict.ok()) {
    outcome.set_report((folder / kReportText).string());
    outcome.set_verdict(*verdict);
    node_.jobs.options().log(absl::StrCat(JobInLog(running.job), ": ", *verdict, " The report is ", outcome.report()));
    for (pb::Events findings = ReadFindings(folder); pb::Event & finding : *findings.mutable_events()) {
      finding.set_report(outcome.report());
      AnnounceEvent(node_, make_coordinator_, running.job, finding);
    }
  } else {
    outcome.set_problem(absl::StrCat(verdict.status().message()));
    node_.jobs.options().log(absl::StrFormat("%s: there is no report of %016x: %s", JobInLog(running.job),
                                             running.recording, outcome.problem()));
  }
  node_.captures.SaveOutcome(outcome);
}

}  // namespace ndtrace
