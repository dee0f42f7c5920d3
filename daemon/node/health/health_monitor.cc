#include "daemon/node/health/health_monitor.h"

#include <algorithm>

#include "absl/strings/str_split.h"
#include "daemon/node/health/gpu_reader.h"
#include "daemon/node/health/host_reader.h"
#include "daemon/node/health/port_reader.h"
#include "daemon/node/health/xid_reader.h"

namespace ndtrace {
namespace {

constexpr int64_t kStuckReaderNs = 10 * kSecond;
// An Xid may be reported after the job that it killed has gone.
constexpr int64_t kLingerNs = 3 * kSecond;
constexpr int64_t kCountersSavePauseNs = 10 * kSecond;
// A recording begins some time after the event that made the job slow.
constexpr int64_t kEventLookBackNs = 600 * kSecond;
constexpr size_t kMaxEventsOfSnapshot = 16;

template <typename Reader>
ReaderThread::Read Owning(const HealthSources& sources) {
  return [reader = std::make_shared<Reader>(sources)](const HealthDemand& demand) { return reader->Read(demand); };
}

std::vector<std::string> UuidsIn(const std::string& list) { return absl::StrSplit(list, ',', absl::SkipEmpty()); }

}  // namespace

struct HealthMonitor::JobView {
  std::shared_ptr<Job> job;
  JobOnHost on_host;
  std::shared_ptr<PartFolder> folder;  // Null unless it is being recorded.
  HostTime begin{};
  std::optional<HostTime> keep_from;  // In a rolling recording.
};

void HealthMonitor::Start(const HealthSources& sources) {
  const auto read_host = [reader = std::make_shared<HostReader>(sources)](const HealthDemand& demand) {
    return reader->Read(demand, HostTime{MonotonicNs()});
  };
  const absl::MutexLock lock(&mutex_);
  sources_.push_back({std::make_unique<ReaderThread>("ndtrace-gpus", Owning<GpuReader>(sources)),
                      "GPU counters (NVML stopped answering)"});
  sources_.push_back(
      {std::make_unique<ReaderThread>("ndtrace-xids", Owning<XidReader>(sources)), "Xids (NVML stopped answering)"});
  sources_.push_back({std::make_unique<ReaderThread>("ndtrace-ports", Owning<PortReader>(sources)),
                      "ports (sysfs stopped answering)"});
  sources_.push_back(
      {std::make_unique<ReaderThread>("ndtrace-host", read_host), "the threads' times (/proc stopped answering)"});
}

HealthMonitor::JobView HealthMonitor::Describe(const std::shared_ptr<Job>& job, HealthDemand& demand) {
  JobView view{job};
  std::vector<std::pair<WatchedProcess, std::shared_ptr<ProcessData>>> watched;
  {
    const LockedJob locked(*job);
    demand.has_jobs |= locked->alive();
    const Recording* recording = locked->running();
    if (recording == nullptr || recording->window.waiting) return view;
    view.folder = recording->folder;
    view.begin = recording->begin();
    // When a job hangs, its segments keep the time before the hang.
    if (recording->keep_ns != 0) view.keep_from = recording->last_records_at - 2 * recording->keep_ns - kSecond;
    for (const auto& [instance, process] : locked->processes) {
      view.on_host.instances.insert(instance);
      view.on_host.pids.insert(process.pid);
      if (process.ended()) continue;
      for (const std::string& uuid : UuidsIn(process.gpus)) view.on_host.gpus[uuid] += !process.is_launcher();
      if (!process.is_launcher()) watched.push_back({{instance, process.pid, process.start_ticks}, process.data});
    }
  }
  for (auto& [process, data] : watched) {
    process.threads = data->LaunchingThreads();
    demand.recorded.push_back(std::move(process));
  }
  return view;
}

void HealthMonitor::Collect() {
  const HostTime now = jobs_.now();
  HealthDemand demand;
  std::vector<JobView> views;
  for (const auto& job : jobs_.List()) views.push_back(Describe(job, demand));
  std::vector<Readings> fresh;
  {
    const absl::MutexLock lock(&mutex_);
    if (sources_.empty()) return;
    if (demand.has_jobs) last_job_at_ = now;
    demand.has_jobs = last_job_at_ && now - *last_job_at_ < kLingerNs;
    auto known = std::exchange(appeared_at_, {});
    for (const JobView& view : views) appeared_at_[view.job] = known.try_emplace(view.job, now).first->second;
    for (Source& source : sources_) {
      source.thread->SetDemand(demand);
      for (Readings& readings : source.thread->Take()) {
        for (const pb::GpuIdentity& gpu : readings.gpus) gpus_[gpu.uuid()] = gpu;
        source.latest = fresh.emplace_back(std::move(readings));
      }
    }
  }
  for (const Readings& readings : fresh) {
    for (const pb::HardwareEvent& event : readings.events) events_.Publish(event);
  }
  const bool recording = std::ranges::any_of(views, [](const JobView& view) { return view.folder != nullptr; });
  const std::vector<pb::HardwareEvent> events = recording ? events_.Recent() : std::vector<pb::HardwareEvent>();
  const absl::MutexLock lock(&mutex_);
  for (auto& [folder, log] : logs_) log.running = false;
  for (const JobView& view : views) {
    if (view.folder) UpdateLog(view, fresh, events);
  }
}

void HealthMonitor::UpdateLog(const JobView& view, const std::vector<Readings>& fresh,
                              const std::vector<pb::HardwareEvent>& events) {
  const auto [entry, is_new] = logs_.try_emplace(view.folder, RecordingLog{.job = view.job});
  entry->second.running = true;
  CounterLog& log = entry->second.log;
  for (const Source& source : sources_) {
    if (is_new) log.Add(source.latest, view.on_host);
    if (source.thread->BusyNs() > kStuckReaderNs) log.NoteUnread(source.when_stuck);
  }
  for (const Readings& readings : fresh) log.Add(readings, view.on_host);
  const HostTime since = std::max(appeared_at_[view.job], view.keep_from.value_or(view.begin) - kEventLookBackNs);
  for (const pb::HardwareEvent& event : events) {
    if (HostTime{event.time_ns()} >= since) log.AddEvent(event);
  }
  if (view.keep_from) log.DropBefore(*view.keep_from);
}

void HealthMonitor::SaveCounters(bool all) {
  const absl::MutexLock saving(&save_mutex_);
  std::vector<std::shared_ptr<PartFolder>> due;
  {
    const absl::MutexLock lock(&mutex_);
    for (const auto& [folder, log] : logs_) {
      if (all || !log.running || !log.saved_at || jobs_.now() - *log.saved_at >= kCountersSavePauseNs)
        due.push_back(folder);
    }
  }
  for (const auto& folder : due) Save(folder);
}

void HealthMonitor::Save(const std::shared_ptr<PartFolder>& folder) {
  RecordingLog copy;
  {
    const absl::MutexLock lock(&mutex_);
    copy = logs_.at(folder);
  }
  // The daemon was restarted, or the recording has been reopened.
  if (!copy.earlier)
    copy.earlier = std::make_shared<const HostCounters>(ReadCounters(folder->path).value_or(HostCounters()));
  HostCounters counters = copy.log.Counters();
  PrependCounters(*copy.earlier, counters);
  {
    const absl::MutexLock writing(&folder->manifest_mutex);
    // A disk that refuses this refuses the manifest too, which is reported.
    if (!folder->discarded) WriteCounters(folder->path, counters).IgnoreError();
  }
  if (const LockedJob locked(*copy.job); Recording* recording = locked->FindRecording(*folder))
    recording->disk_bytes_exact = false;
  const absl::MutexLock lock(&mutex_);
  RecordingLog& log = logs_.at(folder);
  log.saved_at = jobs_.now();
  log.earlier = copy.earlier;
  if (!copy.running && !log.running) logs_.erase(folder);
}

void HealthMonitor::AddToSnapshot(const Job& job, pb::HostSnapshot& host) const {
  std::set<std::string> uuids;
  for (const pb::ProcessSnapshot& process : host.processes()) {
    for (const std::string& uuid : UuidsIn(process.gpu())) uuids.insert(uuid);
  }
  const std::vector<pb::HardwareEvent> events = events_.Recent();
  const absl::MutexLock lock(&mutex_);
  for (const auto& [uuid, gpu] : gpus_) {
    if (uuids.contains(uuid)) *host.add_gpus() = gpu;
  }
  const auto appeared = std::ranges::find(appeared_at_, &job, [](const auto& each) { return each.first.get(); });
  if (appeared == appeared_at_.end()) return;
  for (const pb::HardwareEvent& event : events) {
    const bool stops_work = event.kind() == "xid" || event.kind() == "gpu_lost" || event.kind() == "port_down";
    if (!stops_work || HostTime{event.time_ns()} < appeared->second) continue;
    if (event.has_gpu() && !uuids.contains(event.gpu().uuid())) continue;
    if (host.events_size() == kMaxEventsOfSnapshot) host.mutable_events()->DeleteSubrange(0, 1);
    (*host.add_events() = event).set_time_ns(jobs_.now() - HostTime{event.time_ns()});
  }
}

}  // namespace ndtrace
