// Host's part in recordings whose length is given in steps: when they begin, and when they hold enough.

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "daemon/server/host.h"

namespace ndtrace {
namespace {

// Agents flush twice a second.
constexpr int64_t kCountPeriodNs = 500 * kMillisecond;
// A count reads all that one process has recorded. The pause after it is this many times as long.
constexpr int64_t kCountPauseFactor = 5;

uint64_t OperationsSince(const Member& member, uint64_t repeated) {
  return repeated - std::min(repeated, member.repeated_at_request);
}

struct Leader {
  Pace pace;
  uint64_t passed = 0;
};

// The process that has passed the most steps since the request. Beginning early costs less than beginning late.
Leader LeaderOf(const Job& job, const Recording& recording) {
  Leader leader;
  for (const auto& [instance, member] : recording.members) {
    const auto found = job.processes.find(instance);
    if (found == job.processes.end() || found->second->ended() || found->second->pace.period == 0) continue;
    const Pace pace = recording.window.Corrected(found->second->pace);
    const uint64_t passed = OperationsSince(member, pace.repeated) / pace.period;
    if (leader.pace.period == 0 || passed > leader.passed) leader = {pace, passed};
  }
  return leader;
}

}  // namespace

bool Host::Postpone(const Job& job, Recording& recording) const {
  const Leader leader = LeaderOf(job, recording);
  StepWindow& window = recording.window;
  if (!window.CanPostpone(leader.pace, leader.passed)) return false;
  window.postponed = window.waiting = true;
  window.stepped_ns = now();
  return true;
}

void Host::ExtendLimit(Recording& recording) const {
  if (recording.head.default_limit()) recording.head.set_stop_ns(now() + options_.default_duration_ns);
}

std::shared_ptr<Recording> Host::FollowLedger(Job& job) {
  std::shared_ptr<Recording> recording = job.running();
  if (!recording || !recording->window.counting || !recording->Wanted(now()) || recording->stop_asked) return nullptr;
  StepWindow& window = recording->window;
  const Leader leader = LeaderOf(job, *recording);
  if (window.waiting) {
    if (leader.pace.period != 0 && std::exchange(window.unrecorded, leader.passed) != leader.passed) {
      window.stepped_ns = now();
    }
    ExtendLimit(*recording);
    if (!job.alive() || !window.MustBegin(leader.pace, now())) return nullptr;
    window.waiting = false;
    recording->head.set_begin_ns(now() + kLeadNs);
    recording->SaveBy(now());
    return nullptr;
  }
  // `run` records from the first CUDA call, as it cannot know yet whether there will be a ledger to count by.
  if (!options_.single_recording || window.postponed || window.step_operations == 0 ||
      !window.CanPostpone(leader.pace, leader.passed)) {
    return nullptr;
  }
  job.recordings.pop_back();
  const std::shared_ptr<Recording> later = Open(job, {RandomId(), now()}, recording->head.level(), window.asked);
  later->window.step_operations = window.step_operations;
  Postpone(job, *later);
  return recording;
}

void Host::CountSteps() {
  std::vector<std::pair<std::shared_ptr<Job>, std::shared_ptr<Recording>>> due;
  Lock lock(mutex_);
  for (const auto& job : jobs_) {
    const std::shared_ptr<Recording> recording = job->running();
    if (!recording || !options_.count_steps || !recording->Wanted(now())) continue;
    const StepWindow& window = recording->window;
    if (window.counting && !window.waiting && now() >= window.count_at_ns) due.emplace_back(job, recording);
  }
  for (const auto& [job, recording] : due) {
    if (interrupted_) return;
    const int64_t began_ns = now();
    lock.unlock();
    const absl::StatusOr<StepCount> count = options_.count_steps(recording->part);
    lock.lock();
    StepWindow& window = recording->window;
    window.count_at_ns = now() + std::max(kCountPeriodNs, kCountPauseFactor * (now() - began_ns));
    window.problem = absl::StrCat(count.status().message());
    if (count.ok() && recording->Wanted(now()) && !recording->stop_asked) TakeCount(*job, *recording, *count);
  }
}

void Host::TakeCount(const Job& job, Recording& recording, const StepCount& count) {
  StepWindow& window = recording.window;
  const auto process = job.processes.find(count.instance);
  const auto member = recording.members.find(count.instance);
  const Pace pace = process != job.processes.end() ? process->second->pace : Pace();
  if (count.trusted()) window.step_operations = count.operations;
  if (window.postponed && pace.period != 0 && member != recording.members.end() && member->second.answered) {
    window.unrecorded = OperationsSince(member->second, pace.repeated_at_mark) / window.Corrected(pace).period;
  }
  const bool enough =
      window.IsEnough(count, pace, std::max<size_t>(recording.members.size(), recording.head.roster().entries_size()));
  if (std::exchange(window.counted, count.steps) < count.steps) ExtendLimit(recording);
  recording.SaveBy(now());
  if (!enough) return;
  window.counting = false;
  const bool has_end = window.asked.steps != 0 || window.asked.duration_ns != 0;
  if (!has_end && !options_.single_recording) return;
  recording.head.set_default_limit(false);
  recording.head.set_stop_ns(has_end ? now() + std::max(window.asked.duration_ns, kLeadNs) : 0);
}

}  // namespace ndtrace
