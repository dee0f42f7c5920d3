#include "daemon/analysis/breakdown/host_stalls.h"

#include <algorithm>

#include "base/clock.h"
#include "daemon/analysis/breakdown/thresholds.h"

namespace ndtrace {

HostStallFinder::HostStallFinder(double step_ns)
    : least_ns_(std::max<double>(kThresholds.stall_share * step_ns, kThresholds.min_stall_ns)) {}

std::vector<HostStall> HostStallFinder::Find(const RankTimeline& rank) {
  std::vector<HostStall> stalls;
  for (uint32_t index = 0; index < rank.digest.spans.size(); ++index) {
    const Span& span = rank.digest.spans[index];
    // The rest of a span's idle time lies between its own kernels.
    const int64_t gap_ns = std::min(span.start_ns - busy_until_ns_, span.idle_host_ns);
    if (static_cast<double>(gap_ns) >= least_ns_) stalls.push_back({JobTime{span.start_ns - gap_ns}, gap_ns, index});
    busy_until_ns_ = std::max(busy_until_ns_, span.end_ns());
  }
  return stalls;
}

const StackSample* MainSampleOf(const HostStall& stall, const Stacks& stacks, const RankClock& clock) {
  const auto time_of = [&](const StackSample& sample) { return clock(ProcessTime{sample.time_ns}); };
  absl::flat_hash_map<uint32_t, int64_t> waited_ns;
  const StackSample* main = nullptr;
  int64_t most_ns = 0;
  for (auto sample = std::ranges::upper_bound(stacks.rows, stall.start_ns, {}, time_of);
       sample != stacks.rows.end() && time_of(*sample) <= stall.start_ns + stall.duration_ns; ++sample) {
    if (sample->is_call_site() || sample->gpu_waited_ns == 0) continue;
    const int64_t ns = waited_ns[sample->stack] += sample->gpu_waited_ns;
    if (ns > most_ns) main = &*sample, most_ns = ns;
  }
  return main;
}

}  // namespace ndtrace
