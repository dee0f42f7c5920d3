#include "daemon/cluster/job_events.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "daemon/cluster/automatic_capture.h"
#include "daemon/node/history/events.h"
#include "daemon/node/history/straggler.h"

namespace ndtrace {
namespace {

// A job's ranks are compared often while it is young, and less often the more hosts have to be asked.
constexpr int64_t kShortestComparisonPeriodNs = 2 * kSecond;
constexpr int64_t kLongestComparisonPeriodNs = 60 * kSecond;
constexpr int64_t kComparisonPeriodPerHostNs = 100 * kMillisecond;
constexpr int64_t kPeriodsInAJobsAge = 4;
// Two comparisons confirm each other only if this many steps lie between them.
constexpr uint64_t kStepsBetweenComparisons = 8;
constexpr int64_t kPeriodsACheckStands = 4;
constexpr int64_t kAnnouncementWaitNs = 10 * kSecond;

bool AreAlike(const pb::StragglerCheck& a, const pb::StragglerCheck& b) {
  return a.result() == b.result() &&
         std::ranges::equal(a.ranks(), b.ranks(), {}, &pb::RankPlace::rank, &pb::RankPlace::rank);
}

}  // namespace

bool AnnounceEvent(Node& node, const CoordinatorFactory& make_coordinator, const pb::JobSelector& job,
                   pb::Event event) {
  event.set_host(node.jobs.options().name);
  event.set_wall_ns(absl::GetCurrentTimeNanos());
  const bool announced = make_coordinator({.uid = job.uid()}).Announce(job, event).value_or(false);
  if (announced) node.history.RunCommand(job, event);
  return announced;
}

void JobEvents::AnnounceAndLog(const pb::JobSelector& job, const pb::Event& event) {
  if (!AnnounceEvent(node_, make_coordinator_, job, event)) return;
  node_.jobs.options().log(absl::StrCat(JobInLog(job), ": ", event.summary()));
}

void JobEvents::Poll() {
  const auto announce_due = [&] {
    for (const pb::PeerEvent& due : node_.history.TakeDueEvents()) AnnounceAndLog(due.job(), due.event());
  };
  announce_due();
  std::erase_if(comparisons_, [](const auto& each) { return each.first.expired(); });
  std::erase_if(announce_stall_at_, [](const auto& each) { return each.first.expired(); });
  for (const auto& job : node_.jobs.List()) {
    AnnounceIfStalledUnsaid(job);
    if (node_.jobs.shutting_down() || !IsDue(*job, comparisons_[job])) continue;
    LookForStraggler(*job, comparisons_[job]);
    announce_due();
  }
}

void JobEvents::AnnounceIfStalledUnsaid(const std::shared_ptr<Job>& job) {
  {
    const LockedJob locked(*job);
    if (!locked->stall.stalled || !locked->alive() || locked->condition.has_stall() || node_.jobs.shutting_down()) {
      announce_stall_at_.erase(job);
      return;
    }
    const HostTime now = node_.jobs.now();
    if (now < announce_stall_at_.try_emplace(job, now + kAnnouncementWaitNs + locked->BackoffNs()).first->second)
      return;
    announce_stall_at_.erase(job);
  }
  const pb::JobSelector selector = SelectorOf(job->id());
  const absl::StatusOr<std::optional<Hang>> hang = make_coordinator_({.uid = selector.uid()}).CheckForHang(selector);
  if (hang.ok() && *hang) AnnounceAndLog(selector, StallEvent(**hang));
}

bool JobEvents::IsDue(Job& job, Comparisons& comparisons) const {
  const LockedJob locked(job);
  const TracedProcess* process = LowestSteppingRank(*locked);
  if (process == nullptr || locked->BackoffNs() != 0 || locked->stall.stalled) return false;
  const StepProgress& progress = process->ledger.progress;
  const HostTime now = node_.jobs.now();
  // A slowdown may have a straggler behind it, which should not wait for the next turn.
  const uint64_t slowdown = locked->condition.slowdown().id();
  if (std::exchange(comparisons.slowdown, slowdown) != slowdown) comparisons.first_at = comparisons.next_at = now;
  if (now < comparisons.next_at || progress.steps() < kFewestStepsForStraggler + kStepsBetweenComparisons / 2 ||
      progress.repeated < comparisons.repeated + kStepsBetweenComparisons * progress.period) {
    return false;
  }
  if (comparisons.repeated == 0) comparisons.first_at = now;
  comparisons.repeated = progress.repeated;
  return true;
}

void JobEvents::LookForStraggler(Job& job, Comparisons& comparisons) {
  // Once they are known, the job's hosts need not be looked for in the whole cluster.
  pb::JobSelector selector = SelectorOf(job.id());
  selector.mutable_hosts()->Assign(comparisons.hosts.begin(), comparisons.hosts.end());
  Coordinator coordinator = make_coordinator_({.uid = job.id().uid});
  const absl::StatusOr<Coordinator::Comparison> found = coordinator.CompareEnqueues(selector);
  const HostTime now = node_.jobs.now();
  const int64_t period_ns = std::clamp((now - comparisons.first_at) / kPeriodsInAJobsAge, kShortestComparisonPeriodNs,
                                       kLongestComparisonPeriodNs) +
                            kComparisonPeriodPerHostNs * static_cast<int64_t>(coordinator.hosts_asked());
  comparisons.next_at = now + period_ns;
  comparisons.hosts = found.ok() && found->has_all_ranks ? found->other_hosts : std::vector<std::string>();
  if (!found.ok()) return;

  // A straggler comes and goes only when two comparisons in a row agree.
  pb::StragglerCheck check = found->check;
  const bool confirmed = AreAlike(std::exchange(comparisons.latest, check), check);
  const pb::JobCondition condition = LockedJob(job)->condition;
  const int64_t step_ns = LockedJob(job)->StepNs();
  if (check.result() == pb::StragglerCheck::FOUND && !confirmed) {
    check = StragglerCannotBeTold("a rank has been last to enqueue, but not for long enough yet");
  }
  check.set_valid_ns(kPeriodsACheckStands * std::max({period_ns, kLongestComparisonPeriodNs / kPeriodsACheckStands,
                                                      static_cast<int64_t>(kStepsBetweenComparisons) * step_ns}));
  coordinator.PublishCheck(check);
  if (check.result() == pb::StragglerCheck::FOUND) {
    pb::JobRecord known;
    *known.mutable_condition() = condition;
    if (const pb::Event event = StragglerEvent(check); IsNews(known, event, 0)) AnnounceAndLog(selector, event);
  } else if (check.result() == pb::StragglerCheck::NONE && confirmed && condition.has_straggler()) {
    AnnounceAndLog(selector, RecoveryEvent(condition.straggler()));
  }
}

}  // namespace ndtrace
