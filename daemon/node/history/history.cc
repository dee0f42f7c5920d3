#include "daemon/node/history/history.h"

#include <algorithm>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/status.h"
#include "base/text.h"
#include "daemon/node/history/events.h"
#include "daemon/node/history/health_counter.h"
#include "daemon/output/clock_time.h"
#include "daemon/output/history_render.h"

namespace ndtrace {
namespace {

constexpr size_t kMaxHistoryReplyBytes = size_t{16} << 20;
constexpr size_t kLossesShown = 8;

std::unique_ptr<const HistoryStore> OpenStore(const NodeOptions& options) {
  if (options.history.max_bytes == 0) return nullptr;
  return std::make_unique<HistoryStore>(options.state_dir / kHistoryFile, options.history, HistoryStore::Limits());
}

HistoryRow RowOf(pb::JobRecord record) {
  record.clear_running();  // Whoever reads the row knows the jobs that are running from memory.
  record.mutable_condition()->clear_check();
  return {HistoryRow::kJob, record.id(),           record.uid(),
          record.name(),    record.seen_wall_ns(), record.SerializeAsString()};
}

int64_t SinceWallNs(const pb::HistoryRequest& request) {
  return absl::GetCurrentTimeNanos() - std::clamp<int64_t>(request.since_ns(), 0, kMaxTime);
}

}  // namespace

History::History(const JobTable& jobs, HardwareEvents& hardware)
    : jobs_(jobs), store_(OpenStore(jobs.options())), command_(jobs.options()) {
  hardware.Subscribe([this](const pb::HardwareEvent& event) { NoteHardware(event); });
}

History::~History() {
  if (!store_) return;
  Poll();
  const absl::MutexLock lock(&mutex_);
  for (auto& [job, tracked] : tracked_) {
    if (tracked.tracker.record().running()) Store(tracked);
  }
}

void History::LoadEarlierJobs() {
  const auto rows = store_ ? store_->EarlierJobs() : std::make_shared<const std::vector<HistoryRow>>();
  if (!rows) return;
  auto& earlier = earlier_.emplace();
  for (const HistoryRow& row : *rows) {
    if (pb::JobRecord record; record.ParseFromString(row.body)) {
      earlier.emplace(std::pair(record.uid(), record.name()), std::move(record));
    }
  }
}

History::Tracked& History::Observe(const std::shared_ptr<Job>& job, JobState& state) {
  Tracked& tracked = tracked_[job];
  if (earlier_ && !tracked.stored && !tracked.resumed) {
    for (auto [it, end] = earlier_->equal_range({job->id().uid, job->id().name}); it != end; ++it) {
      if (!tracked.tracker.Resume(state, it->second)) continue;
      tracked.resumed = true;
      earlier_->erase(it);
      break;
    }
  }
  tracked.tracker.Observe(state, {jobs_.now(), absl::GetCurrentTimeNanos()}, jobs_.options());
  if (earlier_ && tracked.tracker.TakeChange(jobs_.now())) Store(tracked);
  return tracked;
}

void History::Store(Tracked& tracked) {
  const pb::JobRecord& record = tracked.tracker.record();
  if (!store_ || record.id() == 0) return;
  const bool is_job = tracked.tracker.is_job();
  if (std::exchange(tracked.stored, is_job) || is_job) {
    store_->Put(is_job ? RowOf(record) : HistoryRow{.id = record.id()});
  }
}

void History::Poll() {
  {
    const absl::MutexLock lock(&mutex_);
    if (!earlier_) LoadEarlierJobs();
    if (earlier_) {
      for (auto& [job, tracked] : tracked_) {
        if (job.expired() && tracked.tracker.TakeChange(jobs_.now())) Store(tracked);
      }
      std::erase_if(tracked_, [](const auto& each) { return each.first.expired(); });
    }
    for (const auto& job : jobs_.List()) Observe(job, *LockedJob(*job));
  }
  LogStoreState();
}

void History::LogStoreState() {
  const HistoryStore::State now = store_state();
  HistoryStore::State before;
  if (const absl::MutexLock lock(&mutex_); true) before = std::exchange(logged_, now);
  const auto& log = jobs_.options().log;
  if (now.damaged_files != before.damaged_files) {
    log(absl::StrCat("the history's database was damaged; it is kept as ", kHistoryFile, ".damaged, and begun anew"));
  }
  if (now.problem.empty() != before.problem.empty()) {
    log(now.problem.empty() ? absl::StrCat("the history is written again; ", Plural(now.lost_rows, "update"),
                                           " could not be kept since the daemon started")
                            : absl::StrCat("the history is kept in memory only, as ", kHistoryFile,
                                           " cannot be written: ", now.problem));
  }
}

std::vector<pb::PeerEvent> History::TakeDueEvents() {
  std::vector<pb::PeerEvent> due;
  const absl::MutexLock lock(&mutex_);
  for (auto& [weak, tracked] : tracked_) {
    const std::shared_ptr<Job> job = weak.lock();
    if (!job || !tracked.tracker.record().running() || jobs_.shutting_down()) continue;
    std::optional<pb::Event> event =
        tracked.tracker.TakeDueEvent(*LockedJob(*job), jobs_.now(), jobs_.options().history.slowdown);
    if (!event) continue;
    *due.emplace_back().mutable_job() = SelectorOf(job->id());
    *due.back().mutable_event() = *std::move(event);
  }
  return due;
}

absl::StatusOr<bool> History::Note(const Caller& caller, const pb::PeerEvent& message) {
  const absl::MutexLock lock(&mutex_);
  NDT_ASSIGN_OR_RETURN(const std::shared_ptr<Job> job, SelectJob(jobs_, caller, message.job()));
  const LockedJob locked(*job);
  JobTracker& tracker = Observe(job, *locked).tracker;
  if (message.has_check()) tracker.SetCheck(message.check(), *locked, jobs_.now());
  if (!message.has_event() ||
      (!message.agreed() && !IsNews(tracker.record(), message.event(), jobs_.options().history.slowdown))) {
    return false;
  }
  tracker.Add(message.event(), *locked, jobs_.now());
  return true;
}

void History::NoteHardware(const pb::HardwareEvent& hardware) {
  const pb::Event event = DeviceEvent(hardware, jobs_.options().name);
  const std::string& gpu = hardware.gpu().uuid();
  // All users see this copy, so it has nothing of a job.
  if (store_) {
    store_->Put({.kind = HistoryRow::kHardware,
                 .id = event.id(),
                 .wall_ns = event.wall_ns(),
                 .body = event.SerializeAsString()});
  }
  std::vector<std::string> inputs;
  {
    const absl::MutexLock lock(&mutex_);
    ++hardware_events_[{event.cause(), gpu}];
    for (const auto& job : jobs_.List()) {
      const LockedJob locked(*job);
      JobTracker& tracker = Observe(job, *locked).tracker;
      const auto& ranks = tracker.record().ranks();
      const auto user =
          std::ranges::find_if(ranks, [&](const auto& each) { return absl::StrContains(each.gpu(), gpu); });
      if (!tracker.record().running() || user == ranks.end()) continue;
      pb::Event own = event;
      if (!gpu.empty() && user->has_rank()) own.mutable_culprits(0)->set_rank(user->rank());
      inputs.push_back(RenderEventJson(own, &tracker.record()));
      tracker.Add(own, *locked, jobs_.now());
    }
  }
  command_.Submit(inputs.size() == 1 ? inputs.front() : RenderEventJson(event, nullptr));
}

void History::RunCommand(const pb::JobSelector& selector, const pb::Event& event) {
  pb::JobRecord record;
  record.set_name(selector.name());
  record.set_uid(selector.uid());
  if (const auto job = SelectJob(jobs_, {.uid = selector.uid()}, selector); job.ok()) {
    record.set_attempt((*job)->id().attempt);
  }
  command_.Submit(RenderEventJson(event, &record));
}

HistoryMetrics History::Metrics() {
  const HistoryStore::State state = store_state();
  const absl::MutexLock lock(&mutex_);
  return {state.problem.empty(), state.lost_rows + state.damaged_files, command_.succeeded(), command_.failed(),
          hardware_events_};
}

std::vector<std::string> History::ForEachJob(const RowFilter& filter,
                                             const std::function<bool(pb::JobRecord&)>& visit) {
  std::vector<pb::JobRecord> in_memory;
  std::set<uint64_t> known;
  // Until the earlier jobs have been read, one that is about to be resumed would be listed twice. This waits for that.
  if (store_ && !store_->EarlierJobs()) store_->Read(filter, [](const HistoryRow& /*row*/) { return false; });
  Poll();
  {
    const absl::MutexLock lock(&mutex_);
    for (const auto& [job, tracked] : tracked_) {
      const pb::JobRecord& record = tracked.tracker.record();
      const HistoryRow row{.uid = record.uid(), .name = record.name(), .wall_ns = record.seen_wall_ns()};
      if ((tracked.tracker.is_job() || record.running()) && filter.Passes(row)) in_memory.push_back(record);
      known.insert(record.id());
    }
  }
  std::ranges::sort(in_memory, std::greater(), &pb::JobRecord::seen_wall_ns);
  const bool wants_more = std::ranges::all_of(in_memory, visit);
  if (!store_) return {"it keeps no history of earlier jobs or hardware events, as --history-mib is 0"};

  std::vector<std::string> warnings;
  pb::JobRecord record;
  const auto take_job = [&](const HistoryRow& row) {
    return known.contains(row.id) || !record.ParseFromString(row.body) || visit(record);
  };
  if (wants_more) warnings.push_back(store_->Read(filter, take_job));
  const auto take_loss = [&](const HistoryRow& row) {
    warnings.push_back(absl::StrCat("up to ", FormatClockTime(row.wall_ns), ", ", row.body));
    return warnings.size() < kLossesShown;
  };
  store_->Read({HistoryRow::kLoss, filter.since_wall_ns, filter.uid}, take_loss);
  if (const std::string problem = store_->state().problem; !problem.empty()) {
    warnings.push_back(absl::StrCat("its latest history is in memory only, as it cannot be written (", problem, ")"));
  }
  if (const int64_t age_ns = jobs_.options().history.max_age_ns;
      absl::GetCurrentTimeNanos() - filter.since_wall_ns > age_ns + 3600 * kSecond) {
    warnings.push_back("it keeps only " + Plural(age_ns / (86'400 * kSecond), "day") + " (--history-days)");
  }
  std::erase(warnings, "");
  return warnings;
}

pb::HostHistory History::Query(const Caller& caller, const pb::HistoryRequest& request) {
  pb::HostHistory result;
  result.set_host(jobs_.options().name);
  RowFilter filter{.since_wall_ns = SinceWallNs(request)};
  if (request.has_name()) filter.name = request.name();
  if (request.has_uid() || !caller.admin) filter.uid = request.has_uid() ? request.uid() : caller.uid;
  if (!caller.admin && filter.uid != caller.uid) {
    result.add_warnings("it shows you only your own jobs");
    return result;
  }
  size_t bytes = 0;
  const auto take = [&](pb::JobRecord& record) {
    if (result.jobs_size() >= request.most_jobs() || bytes > kMaxHistoryReplyBytes) {
      result.add_warnings(absl::StrCat("only its latest ", Plural(result.jobs_size(), "job"),
                                       " are shown; choose with --job, --since or --hosts"));
      return false;
    }
    record.clear_instances();
    bytes += record.ByteSizeLong();
    result.add_jobs()->Swap(&record);
    return true;
  };
  for (std::string& warning : ForEachJob(filter, take)) result.add_warnings(std::move(warning));
  result.set_wall_ns(absl::GetCurrentTimeNanos());
  return result;
}

pb::HostHealth History::Health(const pb::HistoryRequest& request) {
  HealthCounter counter(jobs_.options().name);
  const int64_t since_wall_ns = SinceWallNs(request);
  std::vector<std::string> warnings = ForEachJob({.since_wall_ns = since_wall_ns}, [&](const pb::JobRecord& record) {
    counter.AddJob(record, since_wall_ns);
    return true;
  });
  const auto take_event = [&](const HistoryRow& row) {
    if (pb::Event event; event.ParseFromString(row.body)) counter.AddHardwareEvent(event);
    return true;
  };
  const std::string problem = store_ ? store_->Read({HistoryRow::kHardware, since_wall_ns}, take_event) : "";
  if (!problem.empty() && std::ranges::count(warnings, problem) == 0) warnings.push_back(problem);
  pb::HostHealth result = counter.Result();
  result.mutable_warnings()->Assign(warnings.begin(), warnings.end());
  return result;
}

}  // namespace ndtrace
