// Why a host launches work later than its peers. Each cause must be large enough to account for the delay.

#include "daemon/analysis/causes/suspect.h"

namespace ndtrace {
namespace {

std::optional<Cause> FindRemoteNumaNode(const Suspect& suspect, double delay_ns) {
  const auto remote = suspect.Compare("remote_numa_time", Measurement::kShare, [](const CounterWindow& rank) {
    if (!rank.gpu() || !rank.gpu()->has_numa_node()) return std::optional<double>();
    return rank.ShareWhere(counter::kThreadNumaNode, [&](int64_t node) { return node != rank.gpu()->numa_node(); });
  });
  if (!remote || remote->value - *remote->peers < kThresholds.min_remote_numa_share) return std::nullopt;
  // The wrong node makes each launch somewhat slower. It does not make a host pause.
  const Measurement paused = suspect.CompareSteps([](const StepProfile& step) { return step.paused_ns; });
  const Measurement busy = suspect.CompareSteps([](const StepProfile& step) { return step.host_busy_ns; });
  if (paused.value - *paused.peers >= kThresholds.general_share * delay_ns || busy.value == 0 ||
      busy.ratio() > kThresholds.max_remote_numa_ratio) {
    return std::nullopt;
  }
  return Cause{"remote_numa_node", {*remote}};
}

}  // namespace

std::optional<Cause> FindHostCause(const Suspect& suspect) {
  const Measurement idle = suspect.CompareSteps([](const StepProfile& step) { return step.time.idle_host; });
  const double delay_ns = idle.value - *idle.peers;
  if (delay_ns <= 0) return std::nullopt;
  struct Candidate {
    std::string_view cause, measurement;
    CounterKind counter;
    Measurement::Unit unit;
    double ns_each;
  };
  // A thread that its cgroup holds back also counts as waiting for a core, so that comes first.
  const Candidate candidates[] = {
      {"cpu_throttling", "cgroup_throttled", counter::kCgroupThrottled, Measurement::kNanoseconds, 1},
      {"cpu_contention", "core_wait", counter::kThreadWaiting, Measurement::kNanoseconds, 1},
      {"page_faults", "major_faults", counter::kMajorFaults, Measurement::kCount, kThresholds.major_fault_ns}};
  for (const Candidate& each : candidates) {
    const auto lost = suspect.Compare(each.measurement, each.unit,
                                      [&](const CounterWindow& rank) { return rank.RisePerStep(each.counter); });
    if (lost && (lost->value - *lost->peers) * each.ns_each >= kThresholds.most_of_excess * delay_ns &&
        lost->ratio() >= kThresholds.host_counter_ratio) {
      return Cause{each.cause, {*lost}};
    }
  }
  return FindRemoteNumaNode(suspect, delay_ns);
}

}  // namespace ndtrace
