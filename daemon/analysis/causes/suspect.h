#pragma once

// What each family of causes is given and returns.

#include "daemon/analysis/causes/causes.h"
#include "daemon/analysis/causes/counter_window.h"

namespace ndtrace {

// One of a finding's ranks, and some ranks that the finding does not name, in the steps that it shows in.
struct Suspect {
  using Quantity = std::function<std::optional<double>(const CounterWindow&)>;

  // The quantity on the rank, and its median on the peers. Nothing if either is unknown.
  std::optional<Measurement> Compare(std::string_view name, Measurement::Unit unit, const Quantity& quantity) const;
  // The same for the mean over the steps of something in the ranks' profiles.
  Measurement CompareSteps(double (*quantity)(const StepProfile&)) const;

  const CauseInput& input;
  const Finding& finding;
  const CounterWindow& own;
  std::vector<const CounterWindow*> peers;
};

struct Cause {
  std::string_view name;
  std::vector<Measurement> evidence;
};

// Whether a count of errors is far above the peers'.
bool HasManyErrors(const std::optional<Measurement>& errors);
// An Xid that the rank's GPU has had, and most of its peers' have not.
std::optional<Cause> FindXid(const Suspect& suspect);

// For the findings slow_gpu, slow_host and slow_link.
std::optional<Cause> FindGpuCause(const Suspect& suspect);
std::optional<Cause> FindHostCause(const Suspect& suspect);
std::optional<Cause> FindLinkCause(const Suspect& suspect);

}  // namespace ndtrace
