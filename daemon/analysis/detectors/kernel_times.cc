#include "daemon/analysis/detectors/kernel_times.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "daemon/analysis/breakdown/thresholds.h"

namespace ndtrace {
namespace {

// Lookups and sorts, attention over packed sequences, and experts' grouped products. With one grid, their times differ.
bool IsDataDependent(std::string_view name) {
  constexpr std::string_view kWords[] = {"embedding", "lookup", "index",  "gather",      "scatter",   "sparse",
                                         "jagged",    "hash",   "unique", "sort",        "segment",   "topk",
                                         "varlen",    "flash",  "fmha",   "attn",        "attention", "sdpa",
                                         "grouped",   "moe",    "expert", "groupproblem"};
  const std::string lower = absl::AsciiStrToLower(std::string(name));
  return std::ranges::any_of(kWords, [&](std::string_view word) { return lower.find(word) != std::string::npos; });
}

struct TimeByDependence {
  double dependent_ns = 0, other_ns = 0;
};

TimeByDependence DivideByDependence(const Rank& rank) {
  TimeByDependence time;
  for (const pb::KernelTotal& total : rank.head().kernel_totals()) {
    if (total.communication()) continue;
    (IsDataDependent(rank.name(total.name())) ? time.dependent_ns : time.other_ns) += total.total_ns();
  }
  return time;
}

double MpsPercentage(const Rank& rank) {
  double percentage = 0;
  return absl::SimpleAtod(std::string(rank.setting("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE")), &percentage) ? percentage
                                                                                                       : 100;
}

}  // namespace

bool ExcessIsInDataDependentKernels(const Rank& rank, const Rank& peer) {
  const TimeByDependence own = DivideByDependence(rank), usual = DivideByDependence(peer);
  const double dependent_ns = own.dependent_ns - usual.dependent_ns, other_ns = own.other_ns - usual.other_ns;
  return dependent_ns > 0 && dependent_ns >= kThresholds.confined_share * (dependent_ns + other_ns) &&
         other_ns < kThresholds.most_of_excess * (kThresholds.slow_gpu_ratio - 1) * usual.other_ns;
}

std::optional<double> SharedKernelsRatio(const Rank& rank, const Rank& peer, double share) {
  absl::flat_hash_map<std::string, const pb::KernelTotal*> of_peer;
  for (const pb::KernelTotal& total : peer.head().kernel_totals()) of_peer[peer.name(total.name())] = &total;
  std::vector<std::pair<double, double>> ratios;  // With the peer's time.
  double all_ns = 0;
  for (const pb::KernelTotal& total : rank.head().kernel_totals()) {
    const auto found = of_peer.find(rank.name(total.name()));
    if (total.communication() || found == of_peer.end() || found->second->count() != total.count()) continue;
    ratios.emplace_back(Share(total.total_ns(), found->second->total_ns()), found->second->total_ns());
    all_ns += ratios.back().second;
  }
  std::ranges::sort(ratios);
  double below_ns = 0;
  for (const auto& [ratio, ns] : ratios) {
    if ((below_ns += ns) > share * all_ns) return ratio;
  }
  return std::nullopt;
}

std::string_view KnownHandicap(const Rank& rank, const Rank& peer) {
  if (MpsPercentage(rank) < MpsPercentage(peer)) return "shared_gpu";
  return !rank.gpu_name.empty() && !peer.gpu_name.empty() && rank.gpu_name != peer.gpu_name ? "other_gpu_model" : "";
}

}  // namespace ndtrace
