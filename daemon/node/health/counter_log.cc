#include "daemon/node/health/counter_log.h"

#include <algorithm>

namespace ndtrace {
namespace {

constexpr size_t kMaxSeries = 4096;
constexpr size_t kMaxSamplesOfSeries = 2048;
constexpr size_t kMaxSamples = size_t{1} << 19;
constexpr size_t kMaxEventsOfRecording = 256;

bool IsSameEvent(const pb::HardwareEvent& a, const pb::HardwareEvent& b) {
  return a.time_ns() == b.time_ns() && a.text() == b.text() && NameDevice(a) == NameDevice(b);
}

}  // namespace

void CounterLog::Add(const Readings& readings, const JobOnHost& job) {
  for (const pb::GpuIdentity& gpu : readings.gpus) {
    // A process says which GPU it uses only if it sees just one, or has a communicator.
    const auto listed = readings.gpu_processes.find(gpu.uuid());
    const auto is_listed = [&](pid_t pid) { return listed->second.utilization.contains(pid); };
    const bool has_list = listed != readings.gpu_processes.end();
    if (job.gpus.contains(gpu.uuid()) || (has_list && std::ranges::any_of(job.pids, is_listed))) {
      counters_.gpus[gpu.uuid()] = gpu;
      if (has_list) AddOtherProcesses(gpu.uuid(), listed->second, job, readings.time);
    }
  }
  for (const Readings::Value& value : readings.values) {
    if (value.key.instance != 0 && !job.instances.contains(value.key.instance)) continue;
    if (value.key.gpu.empty() || counters_.gpus.contains(value.key.gpu)) AddSample(value, readings.time);
  }
  counters_.unread.insert(readings.unread.begin(), readings.unread.end());
}

void CounterLog::AddOtherProcesses(const std::string& uuid, const GpuProcesses& listed, const JobOnHost& job,
                                   HostTime time) {
  int others = 0, own = 0, utilization = 0;
  bool other_client = false, other_outside_mps = false;
  for (const auto& [pid, percent] : listed.utilization) {
    const bool is_own = job.pids.contains(pid);
    ++(is_own ? own : others);
    if (is_own) continue;
    utilization += percent;
    (listed.mps_clients.contains(pid) ? other_client : other_outside_mps) = true;
  }
  // The driver's pids may be of another namespace than the daemon's. Then only their number tells.
  const bool same_pids = own > 0;
  if (const auto users = job.gpus.find(uuid); !same_pids && users != job.gpus.end()) others -= users->second;
  const bool hidden_server = !listed.mps_clients.empty() && !listed.has_mps_server && other_outside_mps;
  others = std::max(others - hidden_server, 0);

  Readings derived;
  derived.Add({.gpu = uuid}, counter::kOtherProcesses, others);
  if (others == 0 || (listed.utilization_known && same_pids && !other_client && !hidden_server))
    derived.Add({.gpu = uuid}, counter::kOtherUtilization, others == 0 ? 0 : std::min(utilization, 100));
  for (const Readings::Value& value : derived.values) AddSample(value, time);
}

void CounterLog::AddSample(const Readings::Value& value, HostTime time) {
  if (counters_.series.size() == kMaxSeries && !counters_.series.contains(value.key))
    return NoteUnread("some processes' counters (there are too many)");
  CounterSeries& series = counters_.series[value.key];
  series.cumulative = value.cumulative;
  std::vector<CounterSample>& samples = series.samples;
  if (!samples.empty() && time <= samples.back().time) return;
  // The latest sample is always there, and stays once it is far enough from the one before.
  const auto spacing = spacings_ns_.find(value.key);
  if (spacing != spacings_ns_.end() && samples.size() > 1 &&
      samples.back().time - samples.end()[-2].time < spacing->second)
    samples.pop_back();
  if (samples.size() >= std::min(kMaxSamplesOfSeries, kMaxSamples / counters_.series.size())) {
    const size_t kept = (samples.size() + 1) / 2;
    for (size_t i = 0; i < kept; ++i) samples[i] = samples[2 * i];
    samples.resize(kept);
    spacings_ns_[value.key] = (time - samples.front().time) / static_cast<int64_t>(kept);
  }
  samples.push_back({time, value.value});
}

void CounterLog::AddEvent(const pb::HardwareEvent& event) {
  std::vector<pb::HardwareEvent>& events = counters_.events;
  if (event.has_gpu() && !counters_.gpus.contains(event.gpu().uuid())) return;
  const auto is_same = [&](const pb::HardwareEvent& other) { return IsSameEvent(event, other); };
  if (events.size() < kMaxEventsOfRecording && std::ranges::none_of(events, is_same)) events.push_back(event);
}

void CounterLog::DropBefore(HostTime time) {
  for (auto& [key, series] : counters_.series) {
    series.samples.erase(series.samples.begin(),
                         std::ranges::lower_bound(series.samples, time, {}, &CounterSample::time));
    if (series.samples.empty()) spacings_ns_.erase(key);
  }
  std::erase_if(counters_.series, [](const auto& each) { return each.second.samples.empty(); });
}

HostCounters CounterLog::Counters() const {
  HostCounters counters = counters_;
  const auto is_of_gpus = [](const std::string& what) { return what.starts_with("GPU counters"); };
  if (counters.gpus.empty() && std::ranges::none_of(counters.unread, is_of_gpus))
    counters.unread.emplace("GPU counters (NVML has given none for the job's GPUs)");
  return counters;
}

void PrependCounters(HostCounters earlier, HostCounters& later) {
  for (auto& [key, series] : earlier.series) {
    CounterSeries& joined = later.series[key];
    std::vector<CounterSample>& samples = series.samples;
    if (!joined.samples.empty())
      std::erase_if(samples, [&](const CounterSample& sample) { return sample.time >= joined.samples.front().time; });
    samples.insert(samples.end(), joined.samples.begin(), joined.samples.end());
    joined = std::move(series);
  }
  for (const pb::HardwareEvent& event : later.events) {
    const auto is_same = [&](const pb::HardwareEvent& other) { return IsSameEvent(event, other); };
    if (std::ranges::none_of(earlier.events, is_same)) earlier.events.push_back(event);
  }
  later.events = std::move(earlier.events);
  later.gpus.merge(earlier.gpus);
  later.unread.merge(earlier.unread);
}

}  // namespace ndtrace
