// Why a rank's transfers are slow: its GPU's PCIe link or NVLinks, or a port of its host.

#include "daemon/analysis/causes/suspect.h"

namespace ndtrace {
namespace {

bool IsFarBelowPeers(const std::optional<Measurement>& rate) {
  return rate && *rate->peers > 0 && rate->value <= kThresholds.slow_rate_share * *rate->peers;
}

std::optional<Cause> FindGpuLinkFault(const Suspect& suspect) {
  const auto highest = [&](std::string_view name, const CounterKind& kind) {
    // An idle link saves power, so only its best counts.
    return suspect.Compare(name, Measurement::kCount, [&](const CounterWindow& rank) { return rank.Highest(kind); });
  };
  const auto errors = [&](std::string_view name, const CounterKind& kind) {
    return suspect.Compare(name, Measurement::kCount, [&](const CounterWindow& rank) { return rank.TotalRise(kind); });
  };
  if (const auto lanes = highest("pcie_lanes", counter::kPcieWidth); IsFarBelowPeers(lanes))
    return Cause{"pcie_link", {*lanes}};
  if (const auto version = highest("pcie_generation", counter::kPcieGeneration); version && version->ratio() < 1)
    return Cause{"pcie_link", {*version}};
  if (const auto replays = errors("pcie_replays", counter::kPcieReplays); HasManyErrors(replays))
    return Cause{"pcie_link", {*replays}};
  if (const auto nvlink = errors("nvlink_errors", counter::kNvlinkErrors); HasManyErrors(nvlink))
    return Cause{"nvlink_errors", {*nvlink}};
  return std::nullopt;
}

bool HasSlowLinkToOtherHost(const Suspect& suspect) {
  const Rank& rank = suspect.own.rank();
  const auto elsewhere = [&](int index) { return suspect.input.timeline.ranks[index].host != rank.host; };
  return std::ranges::any_of(suspect.finding.evidence, [&](const Measurement& link) {
    return link.operation && link.operation->ranks.contains(rank) &&
           std::ranges::any_of(link.operation->ranks.indices, elsewhere);
  });
}

std::optional<Cause> FindPortFault(Suspect suspect) {
  if (!HasSlowLinkToOtherHost(suspect)) return std::nullopt;
  std::erase_if(suspect.peers, [&](const CounterWindow* peer) { return peer->rank().host == suspect.own.rank().host; });
  // The host's worst port against the worst of each other host.
  const auto worst = [&](std::string_view name, const CounterKind& kind) {
    std::string own_port;
    std::optional<Measurement> result = suspect.Compare(name, Measurement::kCount, [&](const CounterWindow& rank) {
      std::optional<double> found;
      for (const std::string& port : rank.BusyPorts()) {
        const std::optional<double> value = kind.cumulative ? rank.TotalRise(kind, port) : rank.Mean(kind, port);
        if (!value || (found && (kind.cumulative ? *value <= *found : *value >= *found))) continue;
        found = value;
        if (&rank == &suspect.own) own_port = port;
      }
      return found;
    });
    if (result) result->detail = own_port;
    return result;
  };
  if (const auto downs = worst("port_downs", counter::kPortDowns); downs && downs->value > 0 && *downs->peers == 0)
    return Cause{"port_flapping", {*downs}};
  if (const auto rate = worst("port_rate", counter::kPortRate); IsFarBelowPeers(rate))
    return Cause{"slow_port", {*rate}};
  if (const auto lanes = worst("port_pcie_lanes", counter::kPortPcieWidth); IsFarBelowPeers(lanes))
    return Cause{"pcie_link", {*lanes}};
  if (const auto errors = worst("port_errors", counter::kPortErrors); HasManyErrors(errors))
    return Cause{"port_errors", {*errors}};
  return std::nullopt;
}

}  // namespace

std::optional<Cause> FindLinkCause(const Suspect& suspect) {
  if (std::optional<Cause> cause = FindGpuLinkFault(suspect)) return cause;
  if (std::optional<Cause> cause = FindPortFault(suspect)) return cause;
  return FindXid(suspect);
}

}  // namespace ndtrace
