#include "daemon/cluster/background_tasks.h"

#include <poll.h>
#include <sys/eventfd.h>

#include "absl/strings/str_cat.h"
#include "daemon/node/history/events.h"

namespace ndtrace {
namespace {

constexpr int kTaskPeriodMs = 100;
constexpr int64_t kRunSnapshotPeriodNs = 2 * kSecond;

}  // namespace

BackgroundTasks::BackgroundTasks(Node& node, CoordinatorFactory make_coordinator)
    : node_(node), make_coordinator_(std::move(make_coordinator)), stop_(eventfd(0, EFD_CLOEXEC)) {
  Repeat("ndtrace-tick", [this] {
    node_.Tick();
    ticked_at_ = HostTime{MonotonicNs()};
  });
  Repeat("ndtrace-save", [this] { SaveState(); });
  Repeat("ndtrace-steps", [this] { CountRecordedSteps(node_.jobs); });
  Repeat("ndtrace-disk", [this] { node_.disk.Sweep(); });
  Repeat("ndtrace-health", [this] { node_.health.Collect(); });
  Repeat("ndtrace-counts", [this] { node_.health.SaveCounters(); });
  Repeat("ndtrace-capture", [this] { automatic_capture_.Poll(); });
  Repeat("ndtrace-stalls", [this] { CheckForStalls(); });
  if (node_.jobs.options().single_recording) return;
  Repeat("ndtrace-history", [this] { node_.history.Poll(); });
  Repeat("ndtrace-events", [this] { job_events_.Poll(); });
}

BackgroundTasks::~BackgroundTasks() {
  eventfd_write(stop_.get(), 1);
  node_.jobs.BeginShutdown();
  for (std::thread& thread : threads_) thread.join();
}

void BackgroundTasks::Repeat(const char* thread_name, std::function<void()> task) {
  threads_.emplace_back([this, thread_name, task = std::move(task)] {
    pthread_setname_np(pthread_self(), thread_name);
    for (pollfd stop{stop_.get(), POLLIN}; poll(&stop, 1, kTaskPeriodMs) <= 0;) task();
  });
}

void BackgroundTasks::CheckForStalls() {
  const NodeOptions& options = node_.jobs.options();
  for (const pb::JobSelector& job : node_.stalls.FindSilentJobs()) {
    const absl::StatusOr<std::optional<Hang>> hang = make_coordinator_({.uid = job.uid()}).CheckForHang(job);
    if (!hang.ok() || !*hang) continue;
    AnnounceEvent(node_, make_coordinator_, job, StallEvent(**hang));
    options.log(absl::StrCat(JobInLog(job), " is stalled. ", (*hang)->summary, " ", (*hang)->findings.front().summary));
  }
  if (!options.single_recording) node_.stalls.NoteCrashes();
}

void BackgroundTasks::SaveState() {
  const NodeOptions& options = node_.jobs.options();
  node_.SaveManifests();
  if (!options.single_recording) return node_.stalls.SaveEvidence();
  if (options.now() < next_snapshot_at_) return;
  node_.stalls.SaveSnapshotInPart();
  next_snapshot_at_ = options.now() + kRunSnapshotPeriodNs;
}

}  // namespace ndtrace
