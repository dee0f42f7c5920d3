#include "daemon/analysis/hang/hardware_events.h"

#include <algorithm>
#include <map>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "base/text.h"
#include "daemon/store/counters.h"
#include "daemon/timeline/job/warnings.h"

namespace ndtrace {
namespace {

// Hosts go on enqueuing after a GPU has stopped, and the driver reports a timeout only when it has run out.
constexpr int64_t kNearSilenceNs = 60 * kSecond;
constexpr size_t kEventsInSummary = 2;

std::string EventSentence(const HangEvent& each, bool first) {
  const pb::HardwareEvent& event = each.event;
  const std::string when = absl::StrCat(FormatDuration(std::abs(each.after_last_operation_ns)),
                                        each.after_last_operation_ns < 0 ? " before" : " after", " the last operation");
  const std::string place = absl::StrCat(NameDevice(event), " of host ", each.host, " (", NameRanks(each.ranks), ")");
  if (event.kind() != "xid") return absl::StrCat(" On ", place, ", ", when, ": ", event.text(), ".");
  return absl::StrCat(first ? " This follows " : " There was also ", event.text(), " on ", place, ", reported ", when,
                      ".");
}

}  // namespace

std::string IdentifyGpu(const pb::HostSnapshot& host, HangRoot& root) {
  const auto gpu = std::ranges::find(host.gpus(), root.gpu, &pb::GpuIdentity::uuid);
  if (gpu == host.gpus().end()) return root.gpu;
  root.gpu_index = gpu->index();
  root.pci_address = gpu->pci_address();
  return absl::StrCat("GPU ", gpu->index(), ", ", root.gpu, root.pci_address.empty() ? "" : ", PCI ", root.pci_address);
}

void AddHardwareEvents(const SnapshotRanks& job, Hang& hang) {
  std::map<const pb::HostSnapshot*, std::vector<int>> nodes_of_host;
  for (int node = 0; node < job.size(); ++node) nodes_of_host[job.hosts[node]].push_back(node);
  for (const auto& [host, nodes] : nodes_of_host) {
    for (const pb::HardwareEvent& event : host->events()) {
      if (event.time_ns() < 0 || event.time_ns() > kMaxTime) continue;
      HangEvent each{host->host(), event, hang.quiet_ns - event.time_ns()};
      for (const int node : nodes) {
        // A job on one host uses no port.
        if (event.has_gpu() ? absl::StrContains(job.processes[node]->gpu(), event.gpu().uuid())
                            : nodes_of_host.size() > 1) {
          each.ranks.push_back(job.ranks[node]);
        }
      }
      if (!each.ranks.empty() && std::abs(each.after_last_operation_ns) <= std::max(kNearSilenceNs, hang.threshold_ns))
        hang.events.push_back(std::move(each));
    }
  }
  // A fault on one GPU often causes Xids on those that it is linked to, so the earliest tells most.
  std::ranges::sort(hang.events, {}, [](const HangEvent& each) {
    return std::tuple(each.event.kind() != "xid", each.after_last_operation_ns, each.ranks.front());
  });
  std::map<GlobalRank, uint32_t> xid_of_rank;
  for (size_t i = 0; i < hang.events.size(); ++i) {
    const HangEvent& each = hang.events[i];
    if (i < kEventsInSummary) hang.summary += EventSentence(each, i == 0);
    if (each.event.kind() != "xid") continue;
    for (const GlobalRank rank : each.ranks) xid_of_rank.emplace(rank, each.event.xid());
  }
  if (hang.events.size() > kEventsInSummary)
    absl::StrAppend(&hang.summary, " --json lists all ", hang.events.size(), " hardware events.");
  for (HangFinding& finding : hang.findings) {
    for (HangRoot& root : finding.roots) {
      if (const auto xid = xid_of_rank.find(root.rank); xid != xid_of_rank.end()) root.xid = xid->second;
    }
  }
}

}  // namespace ndtrace
