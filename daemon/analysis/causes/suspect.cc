#include "daemon/analysis/causes/suspect.h"

namespace ndtrace {

std::optional<Measurement> Suspect::Compare(std::string_view name, Measurement::Unit unit,
                                            const Quantity& quantity) const {
  const std::optional<double> value = quantity(own);
  std::vector<double> others;
  for (const CounterWindow* peer : peers) {
    if (const std::optional<double> other = quantity(*peer)) others.push_back(*other);
  }
  if (!value || others.empty()) return std::nullopt;
  return Measurement{name, unit, *value, Median(std::move(others))};
}

Measurement Suspect::CompareSteps(double (*quantity)(const StepProfile&)) const {
  const auto mean = [&](const CounterWindow& rank) {
    double sum = 0, count = 0;
    for (const int step : input.StepsOf(finding)) {
      const StepProfile& profile = input.profiles[rank.rank().index].steps[step];
      if (profile.present) sum += quantity(profile), ++count;
    }
    return Share(sum, count);
  };
  return Compare("", Measurement::kNanoseconds, mean).value_or(Measurement{.peers = 0});
}

bool HasManyErrors(const std::optional<Measurement>& errors) {
  return errors && errors->value >= kThresholds.min_errors && errors->ratio() >= kThresholds.errors_over_peers;
}

std::optional<Cause> FindXid(const Suspect& suspect) {
  for (const pb::HardwareEvent& event : suspect.own.gpu_events()) {
    if (event.kind() != "xid") continue;
    std::optional<Measurement> had = suspect.Compare("xid", Measurement::kCount, [&](const CounterWindow& rank) {
      const bool same = std::ranges::count(rank.gpu_events(), event.xid(), &pb::HardwareEvent::xid) > 0;
      return rank.gpu() ? std::optional<double>(same) : std::nullopt;
    });
    if (!had || *had->peers > 0) continue;
    had->detail = event.text();
    return Cause{"xid", {*had}};
  }
  return std::nullopt;
}

}  // namespace ndtrace
