#include "daemon/node/history/job_tracker.h"

#include <algorithm>
#include <set>

#include "base/statistics.h"
#include "daemon/node/history/events.h"
#include "daemon/node/monitor/capture_scheduler.h"

namespace ndtrace {
namespace {

constexpr int64_t kSaveEveryNs = 60 * kSecond;
// A process that has used no NCCL may yet prove to be a launcher, or learn its job's name.
constexpr int64_t kUnprovenJobNs = 60 * kSecond;
constexpr int64_t kAnnounceRetryNs = 3 * kSecond;
constexpr int kMaxRememberedInstances = 16;
constexpr int kMaxRememberedRanks = 1024;
constexpr size_t kMaxRememberedGpuBytes = 1024;
// Layers and microbatches pass for steps until about this many true steps have been seen.
constexpr uint64_t kStepsUntilPeriodIsKnown = 4;
// The step that a stall interrupted may be finished by a job that is only being torn down.
constexpr uint64_t kStepsOfARecovery = 2;

// Processes that were restored from a recording's manifest have not.
bool HasConnected(const TracedProcess& process) { return process.stream != 0 || process.closed_at != HostTime{}; }

// Leaves out launchers, and the helpers that inherit a rank's number.
std::vector<const TracedProcess*> RankProcesses(const JobState& job) {
  std::set<std::optional<GlobalRank>> with_operations;
  for (const auto& [instance, process] : job.processes) {
    if (process.ledger.operations > 0) with_operations.insert(process.rank);
  }
  std::vector<const TracedProcess*> ranks;
  for (const auto& [instance, process] : job.processes) {
    const bool is_helper = process.ledger.operations == 0 && with_operations.contains(process.rank);
    if (HasConnected(process) && !process.is_launcher() && !is_helper) ranks.push_back(&process);
  }
  return ranks;
}

pb::RankPlace PlaceOf(const TracedProcess& process) {
  pb::RankPlace place;
  if (process.rank) place.set_rank(*process.rank);
  place.set_gpu(process.gpus.substr(0, kMaxRememberedGpuBytes));
  return place;
}

// Returns whether that changed the record. A rank stays in it when its process is forgotten.
bool AddRank(const TracedProcess& process, pb::JobRecord& record) {
  const pb::RankPlace place = PlaceOf(process);
  for (pb::RankPlace& known : *record.mutable_ranks()) {
    const bool same_rank = known.has_rank() == place.has_rank() && known.rank() == place.rank();
    if (same_rank && (known.gpu() == place.gpu() || place.gpu().empty())) return false;
    if (!same_rank || !known.gpu().empty()) continue;
    known = place;
    return true;
  }
  if (record.ranks_size() == kMaxRememberedRanks) return false;
  *record.add_ranks() = place;
  return true;
}

// Merges each two neighbouring points.
pb::StepSeries Halved(const pb::StepSeries& series) {
  pb::StepSeries halved;
  for (int i = 0; i + 1 < series.steps_size(); i += 2) {
    const uint64_t steps = series.steps(i) + series.steps(i + 1);
    const uint64_t total_us = series.steps(i) * series.step_us(i) + series.steps(i + 1) * series.step_us(i + 1);
    halved.add_end_ms(series.end_ms(i) + series.end_ms(i + 1));
    halved.add_steps(steps);
    halved.add_step_us(total_us / std::max<uint64_t>(steps, 1));
  }
  return halved;
}

}  // namespace

void JobTracker::Observe(JobState& job, Now now, const NodeOptions& options) {
  pb::JobCondition& condition = *record_.mutable_condition();
  if (condition.has_check() && now.host >= check_expires_at_) {
    condition.clear_check();
    job.condition.clear_check();
  }
  if (!record_.running() && condition.end_wall_ns() != 0 && !job.alive()) {
    if (job.condition.end_wall_ns() == 0) job.condition = condition;
    return;
  }
  NoteProcesses(job, now, options.name);
  if (const TracedProcess* process = LowestSteppingRank(job); process != nullptr && record_.running()) {
    NoteSteps(*process, now);
  }
  if (job.condition.start_wall_ns() != condition.start_wall_ns() ||
      job.condition.end_wall_ns() != condition.end_wall_ns()) {
    job.condition = condition;
  }
}

void JobTracker::NoteProcesses(const JobState& job, Now now, const std::string& host) {
  const std::vector<const TracedProcess*> ranks = RankProcesses(job);
  if (ranks.empty()) {
    changed_ |= record_.running();
    is_job_ &= !record_.running() || record_.has_steps() || !record_.events().empty();
    record_.set_running(false);
    return;
  }
  pb::JobCondition& condition = *record_.mutable_condition();
  if (record_.id() == 0) {
    record_.set_id(RandomId());
    record_.set_name(job.id.name);
    record_.set_uid(job.id.uid);
    record_.set_attempt(job.id.attempt);
    condition.set_start_wall_ns(now.wall_ns);
  }
  const bool running = !std::ranges::all_of(ranks, &TracedProcess::ended);
  const bool operates = std::ranges::any_of(ranks, [](const auto* each) { return each->ledger.operations > 0; });
  if (!is_job_) {
    // Until now, ranks and helpers could not be told apart, and ranks may have been inherited.
    record_.clear_ranks();
    record_.set_began_earlier(std::ranges::any_of(
        ranks, [](const auto* each) { return each->ledger.operations > 0 && !each->ledger.from_start; }));
    is_job_ = changed_ = operates || !running || now.wall_ns - condition.start_wall_ns() >= kUnprovenJobNs;
  }
  changed_ |= running != record_.running();
  record_.set_running(running);
  record_.clear_first_exit();
  record_.clear_first_death();
  int64_t last_end_ns = condition.start_wall_ns();
  for (const TracedProcess* process : ranks) {
    changed_ |= AddRank(*process, record_);
    record_.set_world_size(std::max<uint32_t>(record_.world_size(), process->world_size));
    if (record_.scheduler_hosts().empty()) record_.set_scheduler_hosts(process->scheduler_hosts);
    if (record_.instances_size() < kMaxRememberedInstances &&
        std::ranges::count(record_.instances(), process->instance) == 0) {
      record_.add_instances(process->instance);
    }
    if (!process->ended()) continue;
    const int64_t end_ns = now.WallOf(std::max(process->closed_at, process->last_batch_at));
    last_end_ns = std::max(last_end_ns, end_ns);
    pb::RankEnd& first = process->status.exiting() ? *record_.mutable_first_exit() : *record_.mutable_first_death();
    if (first.wall_ns() != 0 && first.wall_ns() <= end_ns) continue;
    (*first.mutable_place() = PlaceOf(*process)).set_host(host);
    first.set_wall_ns(end_ns);
  }
  condition.set_end_wall_ns(running ? 0 : last_end_ns);
  record_.set_seen_wall_ns(running ? now.wall_ns : last_end_ns);
}

bool JobTracker::Resume(const JobState& job, const pb::JobRecord& earlier) {
  const auto is_here = [&](uint64_t instance) { return job.processes.contains(instance); };
  // A job without processes was restored from its evidence. If it still runs, its processes will make another job.
  const bool is_restored = job.processes.empty() && record_.id() == 0 && earlier.attempt() == job.id.attempt &&
                           earlier.condition().end_wall_ns() != 0;
  if (!is_restored && std::ranges::none_of(earlier.instances(), is_here)) return false;
  const pb::JobRecord own = std::exchange(record_, earlier);
  record_.set_running(false);
  record_.mutable_condition()->clear_check();
  for (const pb::Event& event : own.events()) AddEvent(event, record_);
  const pb::StepSeries& points = record_.steps();
  if (points.end_ms_size() != points.steps_size() || points.step_us_size() != points.steps_size()) {
    record_.clear_steps();
  }
  last_point_ms_ = 0;
  for (const uint64_t delta_ms : record_.steps().end_ms()) last_point_ms_ += delta_ms;
  point_ns_ = std::max<int64_t>(point_ns_, last_point_ms_ / kMaxStepPoints * kMillisecond);
  has_earlier_points_ = is_job_ = true;
  return true;
}

void JobTracker::NoteSteps(const TracedProcess& process, Now now) {
  progress_ = process.ledger.progress;
  if (std::exchange(instance_, process.instance) != process.instance) {
    detector_ = {};
    at_last_point_ = {.period = progress_.period};
  }
  detector_.Observe(progress_);
  if (progress_.period != at_last_point_.period && progress_.steps() <= kStepsUntilPeriodIsKnown &&
      !has_earlier_points_) {
    record_.clear_steps();
    last_point_ms_ = 0;
  }
  if (progress_.period != at_last_point_.period || at_last_point_.stepped_ns == 0 || progress_.stepped_ns == 0 ||
      progress_.repeated < at_last_point_.repeated) {
    at_last_point_ = progress_;
    return;
  }
  const uint64_t steps = progress_.steps() - at_last_point_.steps();
  const int64_t took_ns = progress_.stepped_ns - at_last_point_.stepped_ns;
  if (steps == 0 || took_ns < point_ns_) return;
  at_last_point_ = progress_;
  const int64_t end_ns = now.WallOf(process.last_operation_at) - record_.condition().start_wall_ns();
  AddStepPoint(std::max<int64_t>(end_ns, 0) / kMillisecond, steps, took_ns / static_cast<int64_t>(steps));
}

void JobTracker::AddStepPoint(uint64_t end_ms, uint64_t steps, int64_t step_ns) {
  pb::StepSeries& series = *record_.mutable_steps();
  end_ms = std::max(end_ms, last_point_ms_);
  series.add_end_ms(end_ms - std::exchange(last_point_ms_, end_ms));
  series.add_steps(steps);
  series.add_step_us(step_ns / kMicrosecond);
  if (series.steps_size() < kMaxStepPoints) return;
  series = Halved(series);
  point_ns_ = std::max<int64_t>(point_ns_, last_point_ms_ / series.steps_size() * kMillisecond);
}

std::optional<pb::Event> JobTracker::FindEvent(const JobState& job, double threshold) const {
  const pb::JobCondition& condition = record_.condition();
  if (!record_.running() || job.stall.stalled) return std::nullopt;
  if (condition.has_stall()) {
    const bool moved = job.stall.last_operation_at && *job.stall.last_operation_at > stall_noted_at_ &&
                       progress_.repeated >= repeated_at_stall_ + kStepsOfARecovery * progress_.period;
    return moved ? std::optional(RecoveryEvent(condition.stall())) : std::nullopt;
  }
  const std::optional<int64_t> recent_ns = detector_.Recent();
  if (!recent_ns) return std::nullopt;
  if (!condition.has_slowdown()) {
    const std::optional<Slowdown> slowdown = detector_.Check(threshold);
    return slowdown ? std::optional(SlowdownEvent(slowdown->usual_ns, slowdown->recent_ns)) : std::nullopt;
  }
  // The detector's own idea of the usual drifts towards the slower pace.
  const auto usual_ns = static_cast<int64_t>(record_.usual_operation_ns() * static_cast<double>(progress_.period));
  if (usual_ns == 0) return std::nullopt;
  if (Share(*recent_ns, usual_ns) > 1 + threshold / 2) {
    pb::Event worse = SlowdownEvent(usual_ns, *recent_ns);
    return IsNews(record_, worse, threshold) ? std::optional(worse) : std::nullopt;
  }
  pb::Event recovery = RecoveryEvent(condition.slowdown());
  recovery.set_step_ns(*recent_ns);
  recovery.set_usual_step_ns(usual_ns);
  return recovery;
}

std::optional<pb::Event> JobTracker::TakeDueEvent(const JobState& job, HostTime now, double threshold) {
  std::optional<pb::Event> event = FindEvent(job, threshold);
  due_since_ = event ? std::optional(due_since_.value_or(now)) : std::nullopt;
  if (!due_since_ || now - *due_since_ < job.BackoffNs()) return std::nullopt;
  due_since_ = now + kAnnounceRetryNs;
  return event;
}

void JobTracker::Add(const pb::Event& event, JobState& job, HostTime now) {
  if (event.kind() == pb::Event::STALL) {
    repeated_at_stall_ = progress_.repeated;
    stall_noted_at_ = now;
  } else if (event.kind() == pb::Event::SLOWDOWN && !record_.condition().has_slowdown()) {
    record_.set_usual_operation_ns(Share(detector_.Usual().value_or(0), progress_.period));
  }
  if (event.kind() != pb::Event::HARDWARE) due_since_.reset();
  AddEvent(event, record_);
  is_job_ = changed_ = true;
  job.condition = record_.condition();
}

void JobTracker::SetCheck(const pb::StragglerCheck& check, JobState& job, HostTime now) {
  *job.condition.mutable_check() = *record_.mutable_condition()->mutable_check() = check;
  check_expires_at_ = now + std::clamp<int64_t>(check.valid_ns(), 0, kMaxDuration);
}

bool JobTracker::TakeChange(HostTime now) {
  if (!std::exchange(changed_, false) && !(record_.running() && now - saved_at_ >= kSaveEveryNs)) return false;
  saved_at_ = now;
  return true;
}

}  // namespace ndtrace
