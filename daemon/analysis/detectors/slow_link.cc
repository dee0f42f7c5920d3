// Finds links that are slow even at their best. A link whose speed only varies is not blamed.

#include <map>
#include <set>

#include "base/statistics.h"
#include "daemon/analysis/detectors/detector.h"

namespace ndtrace {
namespace {

constexpr size_t kLinksInEvidence = 3;

struct ComparedLink {
  const Link* link;
  std::vector<int> indices;  // Its ranks' positions in Timeline::ranks.
  bool crosses_hosts;
  double ratio = 1;  // Its best time over the best time of comparable links.
  enum State { kHealthy, kUnclear, kSlow } state = kHealthy;
};

std::vector<int> IndicesOf(const Timeline& timeline, const Link& link) {
  std::vector<int> indices;
  for (const int rank : RanksOf(timeline, link)) {
    const auto found =
        std::ranges::lower_bound(timeline.ranks, rank, {}, [](const Rank& each) -> int { return each.rank; });
    if (found != timeline.ranks.end() && found->rank == rank) indices.push_back(found - timeline.ranks.begin());
  }
  std::ranges::sort(indices);
  return indices;
}

// Sets the ratio and state of links that are comparable with each other.
void RateLinks(const Timeline& timeline, std::span<ComparedLink> links) {
  std::vector<double> bests, healthy_medians;
  for (const ComparedLink& each : links) bests.push_back(each.link->best_ns_per_byte);
  const double best = Quantile(bests, kThresholds.baseline_quantile);
  for (const ComparedLink& each : links) {
    if (each.link->best_ns_per_byte >= kThresholds.slow_link_ratio * best) continue;
    healthy_medians.push_back(each.link->median_ns_per_byte);
  }
  // If healthy links often take this long, a link that always did may just have been unlucky.
  const bool few = healthy_medians.size() < kThresholds.min_links_for_quantile;
  const double healthy = Quantile(healthy_medians, few ? 1 : kThresholds.healthy_link_quantile);
  for (ComparedLink& each : links) {
    const Link& link = *each.link;
    double clock_error_ns = 0;  // Only a send and its receive are timed on two clocks.
    for (const int index : link.key.sender == kNoRank ? std::vector<int>() : each.indices) {
      clock_error_ns += static_cast<double>(timeline.clocks[index].bound_ns.value_or(kMaxDuration));
    }
    each.ratio = Share(link.best_ns_per_byte, best);
    const bool steady = link.median_ns_per_byte <= kThresholds.steady_link_ratio * link.best_ns_per_byte;
    const bool certain =
        (link.best_ns_per_byte - kThresholds.steady_link_ratio * healthy) * link.bytes > clock_error_ns;
    if (each.ratio >= kThresholds.slow_link_ratio)
      each.state = steady && certain ? ComparedLink::kSlow : ComparedLink::kUnclear;
  }
}

// Links are comparable if they have the same function and size, and as many ranks on as many hosts. A link that cannot
// be compared with one of other ranks is left out.
std::vector<ComparedLink> CompareLinks(const Timeline& timeline, std::span<const Link> links) {
  std::map<std::tuple<int, int, size_t, size_t>, std::vector<ComparedLink>> classes;
  for (const Link& link : links) {
    if (link.samples < kThresholds.min_link_samples || link.bytes < kThresholds.min_link_bytes) continue;
    const std::vector<int> indices = IndicesOf(timeline, link);
    std::set<std::string_view> hosts;
    for (const int index : indices) hosts.insert(timeline.ranks[index].host);
    classes[{link.key.function, link.key.log2_bytes, indices.size(), hosts.size()}].push_back(
        {&link, indices, hosts.size() > 1});
  }
  std::vector<ComparedLink> compared;
  for (auto& [key, members] : classes) {
    if (std::ranges::count(members, members.front().indices, &ComparedLink::indices) == members.size()) continue;
    RateLinks(timeline, members);
    std::ranges::move(members, std::back_inserter(compared));
  }
  return compared;
}

// The ranks that are in the most slow links. Of those, a rank is less likely if it also has a healthy link that, like
// the slow one, stays in its host or leaves it.
std::vector<int> LikeliestRanks(std::span<const ComparedLink> slow, std::span<const ComparedLink> all) {
  std::set<std::pair<int, bool>> cleared;
  for (const ComparedLink& link : all) {
    if (link.state != ComparedLink::kHealthy) continue;
    for (const int index : link.indices) cleared.emplace(index, link.crosses_hosts);
  }
  std::map<int, std::pair<int, int>> scores;
  std::set<std::vector<int>> counted;
  for (const ComparedLink& link : slow) {
    if (!counted.insert(link.indices).second) continue;
    for (const int index : link.indices) {
      ++scores[index].first;
      scores[index].second += !cleared.contains({index, link.crosses_hosts});
    }
  }
  std::pair<int, int> best;
  for (const auto& [index, score] : scores) best = std::max(best, score);
  std::vector<int> indices;
  for (const auto& [index, score] : scores) {
    if (score == best) indices.push_back(index);
  }
  return indices;
}

Finding SlowLinkFinding(const Timeline& timeline, std::vector<ComparedLink> slow, std::span<const ComparedLink> all) {
  Finding finding{.kind = "slow_link", .ranks = {timeline, LikeliestRanks(slow, all)}};
  std::ranges::sort(slow, std::greater(), &ComparedLink::ratio);
  std::map<std::pair<int, int>, double> factors;  // By group and rank.
  for (const ComparedLink& each : slow) {
    const Link& link = *each.link;
    for (const int index : each.indices) factors[{link.key.group, index}] = 1 / each.ratio;
    if (finding.evidence.size() == kLinksInEvidence) continue;
    finding.evidence.push_back({.name = "best_bandwidth",
                                .unit = Measurement::kBytesPerSecond,
                                .value = 1e9 / link.best_ns_per_byte,
                                .peers = each.ratio * 1e9 / link.best_ns_per_byte,
                                .operation = {{link.key.function, link.bytes, {timeline, each.indices}}}});
  }
  finding.without_fault = [factors](const GpuTask& task) {
    const auto found = IsComputePhase(task.phase) ? factors.end() : factors.find({task.group, task.index});
    return TimeFactors{.gpu = found == factors.end() ? 1 : found->second};
  };
  return finding;
}

}  // namespace

Detections DetectSlowLink(const DetectorInput& input) {
  if (!input.has_enough_steps() || input.timeline.ranks.size() < 2) return {};
  if (input.links.empty()) return {.not_checked = {{"no_timed_links"}}};
  const std::vector<ComparedLink> compared = CompareLinks(input.timeline, input.links);
  if (compared.empty()) {
    const auto in_first = [&](const Link& link) { return link.key.group == input.links.front().key.group; };
    return {.not_checked = {{std::ranges::all_of(input.links, in_first) ? "one_communicator" : "no_comparable_links"}}};
  }
  std::set<std::vector<int>> healthy;  // Ranks whose link is healthy at any size are not blamed for another size.
  for (const ComparedLink& link : compared) {
    if (link.state == ComparedLink::kHealthy) healthy.insert(link.indices);
  }
  std::vector<ComparedLink> slow;
  std::set<int> unclear;
  for (const ComparedLink& link : compared) {
    if (healthy.contains(link.indices)) continue;
    if (link.state == ComparedLink::kSlow) slow.push_back(link);
    if (link.state == ComparedLink::kUnclear) unclear.insert(link.indices.begin(), link.indices.end());
  }
  Detections found;
  if (slow.empty() && !unclear.empty())
    found.not_checked.push_back({"unsteady_links", {input.timeline, {unclear.begin(), unclear.end()}}});
  if (!slow.empty()) found.findings.push_back(SlowLinkFinding(input.timeline, std::move(slow), compared));
  return found;
}

}  // namespace ndtrace
