#include "daemon/node/history/health_counter.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_split.h"

namespace ndtrace {
namespace {

constexpr size_t kMaxCountedGpus = 256;
constexpr size_t kHardwareEventsShown = 10;

// The lower end of Wilson's 95% interval for the share of jobs in which it is the culprit.
double LeastCulpritShare(const pb::HealthCounts& counts) {
  if (counts.culprit() == 0) return 0;
  constexpr double kZ = 1.96;
  const double blamed = counts.culprit(), jobs = std::max(counts.jobs(), counts.culprit());
  return (blamed + kZ * kZ / 2 - kZ * std::sqrt(blamed * (jobs - blamed) / jobs + kZ * kZ / 4)) / (jobs + kZ * kZ);
}

}  // namespace

bool IsLessHealthy(const pb::HealthCounts& a, const pb::HealthCounts& b) {
  return std::pair(LeastCulpritShare(a), a.hardware_events()) > std::pair(LeastCulpritShare(b), b.hardware_events());
}

HealthCounter::Counts& HealthCounter::CountsOf(std::string_view gpu) {
  if (const auto found = by_gpu_.find(gpu); found != by_gpu_.end()) return found->second;
  return by_gpu_[by_gpu_.size() < kMaxCountedGpus || gpu.empty() ? std::string(gpu) : "others"];
}

void HealthCounter::AddJob(const pb::JobRecord& record, int64_t since_wall_ns) {
  std::map<Counts*, std::set<pb::Event::Kind>> blamed_for = {{&CountsOf(""), {}}};
  const auto for_each_gpu = [&](const pb::RankPlace& place, const auto& visit) {
    for (const absl::string_view gpu : absl::StrSplit(place.gpu(), ',', absl::SkipEmpty())) {
      visit(blamed_for[&CountsOf({gpu.data(), gpu.size()})]);
    }
  };
  for (const pb::RankPlace& rank : record.ranks()) for_each_gpu(rank, [](const auto& /*kinds*/) {});
  for (const pb::Event& event : record.events()) {
    if (event.kind() == pb::Event::HARDWARE || event.wall_ns() < since_wall_ns) continue;
    for (const pb::RankPlace& culprit : event.culprits()) {
      if (culprit.host() != host_) continue;
      blamed_for[&CountsOf("")].insert(event.kind());
      for_each_gpu(culprit, [&](auto& kinds) { kinds.insert(event.kind()); });
    }
  }
  for (const auto& [each, kinds] : blamed_for) {
    pb::HealthCounts& counts = each->counts;
    counts.set_jobs(counts.jobs() + 1);
    if (kinds.empty()) continue;
    counts.set_culprit(counts.culprit() + 1);
    counts.set_stalls(counts.stalls() + kinds.count(pb::Event::STALL));
    counts.set_findings(counts.findings() + kinds.count(pb::Event::FINDING));
    counts.set_stragglers(counts.stragglers() + kinds.count(pb::Event::STRAGGLER));
    each->users.insert(record.uid());
    counts.set_users(each->users.size());
  }
}

void HealthCounter::AddHardwareEvent(const pb::Event& event) {
  const std::string gpu = event.culprits().empty() ? "" : event.culprits(0).gpu();
  for (Counts* each : std::set{&CountsOf(""), &CountsOf(gpu)}) {
    each->counts.set_hardware_events(each->counts.hardware_events() + 1);
  }
  if (hardware_.size() < kHardwareEventsShown) hardware_.push_back(event);
}

pb::HostHealth HealthCounter::Result() const {
  pb::HostHealth result;
  result.set_host(host_);
  result.mutable_whole();
  for (const auto& [gpu, each] : by_gpu_) {
    (*(gpu.empty() ? result.mutable_whole() : result.add_gpus()) = each.counts).set_gpu(gpu);
  }
  std::stable_sort(result.mutable_gpus()->begin(), result.mutable_gpus()->end(), IsLessHealthy);
  result.mutable_hardware()->Assign(hardware_.rbegin(), hardware_.rend());
  return result;
}

}  // namespace ndtrace
