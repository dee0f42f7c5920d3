#include "daemon/timeline/rank_counters.h"

#include <algorithm>

namespace ndtrace {

std::vector<RankCounter> CountersOfRank(const Timeline& timeline, const Rank& rank, const HostCounters& host) {
  const int64_t to_host_ns =
      std::clamp(timeline.capture.parts[rank.part].Entry(rank.files.instance).to_host_ns(), -kMaxTime, kMaxTime);
  std::vector<RankCounter> counters;
  for (const auto& [key, series] : host.series) {
    if (key.instance != 0 && key.instance != rank.files.instance) continue;
    if (!key.gpu.empty() && key.gpu != rank.gpu_uuid) continue;
    RankCounter counter{key, series.cumulative};
    for (const CounterSample& sample : series.samples) {
      const int64_t own_ns = int64_t{sample.time} - to_host_ns;
      if (own_ns < 0 || own_ns > kMaxTime) continue;
      const JobTime time = timeline.ClockOf(rank)(ProcessTime{own_ns});
      if (counter.samples.empty() || time > counter.samples.back().time)
        counter.samples.push_back({time, sample.value});
    }
    if (!counter.samples.empty()) counters.push_back(std::move(counter));
  }
  return counters;
}

absl::StatusOr<std::vector<RankCounter>> ReadCountersOfRank(const Timeline& timeline, const Rank& rank) {
  const absl::StatusOr<HostCounters> host = ReadCounters(timeline.capture.parts[rank.part].folder);
  if (absl::IsNotFound(host.status())) return std::vector<RankCounter>();
  if (!host.ok()) return host.status();
  return CountersOfRank(timeline, rank, *host);
}

}  // namespace ndtrace
