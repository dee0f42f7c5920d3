#include "daemon/server/stall_watch.h"

#include "absl/strings/str_cat.h"

namespace ndtrace {
namespace {

constexpr int64_t kOwnSnapshotPeriodNs = 2 * kSecond;

}  // namespace

void StallWatch::Poll() {
  for (const pb::JobSelector& job : host_.FindSilentJobs()) {
    const absl::StatusOr<std::optional<Hang>> hang = coordinator_({.uid = job.uid()}).JudgeSilence(job);
    if (!hang.ok() || !*hang) continue;
    host_.options().log(absl::StrCat("job '", job.name().substr(0, 100), "' of uid ", job.uid(), " is stalled. ",
                                     (*hang)->summary, " ", (*hang)->findings.front().summary));
  }
  if (!host_.options().single_recording) return host_.SaveEvidence();
  if (host_.now() < save_at_ns_) return;
  host_.SaveOwnSnapshot();
  save_at_ns_ = host_.now() + kOwnSnapshotPeriodNs;
}

}  // namespace ndtrace
