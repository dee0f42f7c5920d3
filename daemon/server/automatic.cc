#include "daemon/server/automatic.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/statistics.h"
#include "base/status.h"
#include "base/text.h"
#include "daemon/server/download.h"

namespace ndtrace {
namespace {

// A job whose kernels show no steps is not recorded until the daemon's default limit, but for this long,
constexpr int64_t kCaptureGraceNs = 30 * kSecond;
// plus this many times what its steps should take.
constexpr double kCaptureSlack = 3;
constexpr int64_t kAskHostsEveryNs = kSecond;

std::string JobInLog(const pb::JobSelector& job) {
  return absl::StrCat("job '", job.name().substr(0, 100), "' of uid ", job.uid());
}

}  // namespace

void AutomaticCapture::Poll() {
  for (const SlowedJob& slowed : host_.FindSlowedJobs()) {
    const absl::Status status = Begin(RequestFor(slowed), slowed.slowdown.recent_ns);
    if (status.ok()) continue;
    host_.options().log(absl::StrCat(JobInLog(slowed.job), " has slowed, but is not recorded: ", status.message()));
  }
  for (DueSample& due : host_.FindDueSamples()) {
    due.request.set_automatic("a sample is due every " + FormatDuration(due.request.every_ns()));
    const absl::Status status = Begin(due.request, due.step_ns);
    if (status.ok() || absl::IsAlreadyExists(status)) continue;
    host_.options().log(absl::StrCat(JobInLog(due.request.job()), " is not sampled: ", status.message()));
  }
  for (auto it = running_.begin(); it != running_.end();) {
    const bool ended = HasEnded(*it);
    if (ended) Finish(*it);
    it = ended ? running_.erase(it) : it + 1;
  }
}

pb::StartRequest AutomaticCapture::RequestFor(const SlowedJob& slowed) const {
  const Slowdown& slowdown = slowed.slowdown;
  pb::StartRequest request;
  *request.mutable_job() = slowed.job;
  request.set_steps(host_.options().automatic.steps);
  request.set_automatic(absl::StrCat("step time rose by ",
                                     FormatShare(Share(slowdown.recent_ns, slowdown.usual_ns) - 1), ", from ",
                                     FormatDuration(slowdown.usual_ns), " to ", FormatDuration(slowdown.recent_ns)));
  return request;
}

absl::Status AutomaticCapture::Begin(const pb::StartRequest& request, int64_t step_ns) {
  NDT_ASSIGN_OR_RETURN(const pb::StartReply reply, OwnerOf(request.job()).Start(request));
  if (std::ranges::all_of(reply.hosts(), [](const pb::HostStart& host) { return host.answered() == 0; })) {
    return absl::UnavailableError("no rank began to record; `ndtrace-cli status` shows why");
  }
  host_.options().log(absl::StrFormat("%s: %s; recording %s as %016x", JobInLog(request.job()), request.automatic(),
                                      Plural(request.steps(), "step"), reply.recording()));
  const int64_t steps_ns = std::min<double>(kCaptureSlack * request.steps() * step_ns, kMaxDuration);
  running_.push_back({request.job(), reply.recording(), 0, host_.now() + kCaptureGraceNs + steps_ns});
  return absl::OkStatus();
}

bool AutomaticCapture::HasEnded(Running& running) {
  const bool overdue = host_.now() >= running.deadline_ns;
  if (!overdue && (host_.now() < running.ask_at_ns || host_.IsRecording(running.recording))) return false;
  running.ask_at_ns = host_.now() + kAskHostsEveryNs;
  // If no host can be asked, the fetch says why.
  return OwnerOf(running.job).Conclude(running.job, running.recording, overdue).value_or(true);
}

absl::StatusOr<std::string> AutomaticCapture::KeepReport(const Running& running, const std::filesystem::path& folder) {
  pb::FetchRequest request;
  *request.mutable_job() = running.job;
  request.set_recording(running.recording);
  request.set_digests_only(true);
  Download download(folder);
  absl::Status taken;
  const absl::Status fetched = OwnerOf(running.job).Fetch(request, [&](pb::FetchChunk& chunk) {
    if (taken.ok()) taken = download.Take(chunk);
    return taken.ok();
  });
  NDT_RETURN_IF_ERROR(taken);
  NDT_RETURN_IF_ERROR(fetched);
  NDT_RETURN_IF_ERROR(download.Finish());
  return host_.options().automatic.write_report(folder);
}

void AutomaticCapture::Finish(const Running& running) {
  const std::filesystem::path folder =
      host_.options().state_dir / kReportsFolder / absl::StrFormat("%016x", running.recording);
  const absl::StatusOr<std::string> verdict = KeepReport(running, folder);
  pb::AutomaticCapture outcome;
  outcome.set_recording(running.recording);
  if (verdict.ok()) {
    outcome.set_report((folder / kReportText).string());
    outcome.set_verdict(*verdict);
    host_.options().log(absl::StrCat(JobInLog(running.job), ": ", *verdict, " The report is ", outcome.report()));
  } else {
    outcome.set_problem(absl::StrCat(verdict.status().message()));
    host_.options().log(absl::StrFormat("%s: there is no report of %016x: %s", JobInLog(running.job), running.recording,
                                        outcome.problem()));
  }
  host_.KeepOutcome(outcome);
}

}  // namespace ndtrace
