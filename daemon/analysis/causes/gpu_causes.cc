// Why a GPU computes more slowly than its peers.

#include "daemon/analysis/causes/suspect.h"

namespace ndtrace {
namespace {

std::optional<Measurement> CompareGauge(const Suspect& suspect, std::string_view name, const CounterKind& kind) {
  return suspect.Compare(name, Measurement::kCount, [&](const CounterWindow& rank) { return rank.Mean(kind); });
}

std::optional<Cause> FindOtherProcess(const Suspect& suspect) {
  const auto shared = suspect.Compare("other_processes", Measurement::kShare, [](const CounterWindow& rank) {
    return rank.ShareWhere(counter::kOtherProcesses, [](int64_t count) { return count > 0; });
  });
  if (!shared || shared->value < kThresholds.most_of_steps) return std::nullopt;
  const auto used = suspect.Compare("other_processes_utilization", Measurement::kShare, [](const CounterWindow& rank) {
    const std::optional<double> percent = rank.Mean(counter::kOtherUtilization);
    return percent ? std::optional(*percent / 100) : std::nullopt;
  });
  // A process that only holds memory slows nothing down.
  if (used && used->value - *used->peers >= kThresholds.min_other_utilization) return Cause{"shared_gpu", {*used}};
  if (suspect.own.Mean(counter::kOtherUtilization) || *shared->peers >= kThresholds.most_of_steps) return std::nullopt;
  return Cause{"shared_gpu", {*shared}};
}

std::optional<Cause> FindLowClocks(const Suspect& suspect) {
  const Measurement compute = suspect.CompareSteps([](const StepProfile& step) { return step.time.compute; });
  // A rank without peers in its stage is compared with ranks that do other work.
  const double slowdown = std::min(compute.ratio(), suspect.finding.evidence.front().ratio()) - 1;
  const double least = std::max(kThresholds.most_of_excess * slowdown, kThresholds.min_clock_deficit);
  Cause cause{"low_clocks"};
  for (const auto& clock : {CompareGauge(suspect, "sm_clock", counter::kSmClock),
                            CompareGauge(suspect, "memory_clock", counter::kMemoryClock)}) {
    if (clock && *clock->peers >= (1 + least) * clock->value && *clock->peers > 0) cause.evidence.push_back(*clock);
  }
  if (cause.evidence.empty()) return std::nullopt;
  for (const ClockReason& reason : kSlowdownReasons) {
    auto lowered = suspect.Compare("lowered_clocks_time", Measurement::kShare, [&](const CounterWindow& rank) {
      return rank.ShareWhere(counter::kClockReasons, [&](int64_t bits) { return (bits & reason.bits) != 0; });
    });
    if (!lowered || lowered->value < kThresholds.min_throttled_share) continue;
    lowered->detail = reason.words;
    cause.name = "throttling";
    cause.evidence.push_back(*lowered);
    const auto level = reason.bits == kPowerCap.bits ? CompareGauge(suspect, "power_limit", counter::kPowerLimit)
                                                     : CompareGauge(suspect, "gpu_temperature", counter::kTemperature);
    if (level) cause.evidence.push_back(*level);
    break;
  }
  return cause;
}

std::optional<Cause> FindMemoryErrors(const Suspect& suspect) {
  const auto errors = suspect.Compare("ecc_errors", Measurement::kCount, [](const CounterWindow& rank) {
    return rank.TotalRise(counter::kCorrectedErrors);
  });
  return HasManyErrors(errors) ? std::optional(Cause{"memory_errors", {*errors}}) : std::nullopt;
}

}  // namespace

std::optional<Cause> FindGpuCause(const Suspect& suspect) {
  // Low clocks account for the lost time by their size. The others only coincide with it.
  for (const auto find : {FindLowClocks, FindOtherProcess, FindXid, FindMemoryErrors}) {
    if (std::optional<Cause> cause = find(suspect)) return cause;
  }
  return std::nullopt;
}

}  // namespace ndtrace
