#include "daemon/output/cause_evidence.h"

#include <map>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "base/text.h"
#include "daemon/store/counters.h"

namespace ndtrace {
namespace {

constexpr size_t kMaxGpuLines = 4;

struct CounterWording {
  const char* text;
  double scale = 1;  // From the counter's unit to the text's.
};

}  // namespace

std::optional<std::string> CounterLine(const Measurement& measured) {
  static const auto& wordings = *new std::map<std::string_view, CounterWording>{
      {"sm_clock", {"its SM clock is $value MHz against $peers on its peers"}},
      {"memory_clock", {"its memory clock is $value MHz against $peers on its peers"}},
      {"lowered_clocks_time",
       {"its clocks are lowered by $detail for $value of the time, against $peers on its peers"}},
      {"gpu_temperature", {"its GPU is at $value C against $peers on its peers"}},
      {"power_limit", {"its power limit is $value W against $peers on its peers", 1e-3}},
      {"other_processes",
       {"a process outside the job is on its GPU for $value of the time, against $peers on its peers"}},
      {"other_processes_utilization",
       {"processes outside the job use its GPU for $value of the time, against $peers on its peers"}},
      {"shared_steps", {"a process outside the job is on the GPU in those steps, and not in the faster ones"}},
      {"xid", {"its GPU reported $detail, and its peers' did not"}},
      {"ecc_errors", {"its memory corrected $value ECC errors in the recording, against $peers on its peers"}},
      {"cgroup_throttled", {"its cgroup's CPU limit holds it back for $value a step, against $peers on its peers"}},
      {"core_wait", {"its launching threads wait for a core for $value a step, against $peers on its peers"}},
      {"major_faults", {"it has $value major page faults a step, against $peers on its peers"}},
      {"remote_numa_time",
       {"its launching threads run on another NUMA node than its GPU's for $value of the time, against $peers on its "
        "peers"}},
      {"pcie_lanes", {"its GPU's PCIe link has $value lanes against $peers on its peers"}},
      {"pcie_generation", {"its GPU's PCIe link runs at generation $value against $peers on its peers"}},
      {"pcie_replays", {"its GPU's PCIe link had $value replays in the recording, against $peers on its peers"}},
      {"nvlink_errors", {"its NVLinks had $value errors in the recording, against $peers on its peers"}},
      {"port_downs", {"its host's port $detail went down in the recording (count: $value), and other hosts' did not"}},
      {"port_rate", {"its host's port $detail runs at $value Gb/s against $peers on other hosts", 1e-3}},
      {"port_pcie_lanes", {"the card of its host's port $detail has $value PCIe lanes against $peers on other hosts"}},
      {"port_errors", {"its host's port $detail had $value errors in the recording, against $peers on other hosts"}}};
  const auto wording = wordings.find(measured.name);
  if (wording == wordings.end()) return std::nullopt;
  const auto amount = [&](double value) {
    if (measured.unit == Measurement::kNanoseconds) return FormatDuration(std::min<double>(value, kMaxDuration));
    return measured.unit == Measurement::kShare ? FormatShare(value)
                                                : absl::StrCat(std::round(value * wording->second.scale));
  };
  const std::string rank =
      measured.ranks.global.empty() ? "" : absl::StrCat("on rank ", measured.ranks.global[0], ", ");
  return rank + absl::StrReplaceAll(wording->second.text, {{"$value", amount(measured.value)},
                                                           {"$peers", amount(measured.peers.value_or(0))},
                                                           {"$detail", measured.detail}});
}

std::vector<std::string> GpuLines(const Timeline& timeline, const Finding& finding) {
  std::vector<std::string> lines;
  std::set<std::string_view> named;
  for (const GpuOfRank& gpu : finding.gpus) {
    const Rank& rank = timeline.ranks[gpu.rank_index];
    if (!gpu.index || lines.size() == kMaxGpuLines || !named.insert(rank.gpu_uuid).second) continue;
    pb::GpuIdentity identity;
    identity.set_uuid(rank.gpu_uuid);
    identity.set_index(*gpu.index);
    identity.set_pci_address(gpu.pci_address);
    lines.push_back(absl::StrCat("rank ", rank.rank, " has ", NameGpu(identity), " of host ", rank.host));
  }
  return lines;
}

}  // namespace ndtrace
