#include "daemon/clock/clock_graph.h"

#include <queue>

#include "base/parallel.h"

namespace ndtrace {
namespace {

// Whether a link's limits hold, with its clocks corrected by these maps and each allowed to be off as its fit says.
bool LimitsHold(const OffsetEvidence& evidence, const OffsetFit& from, const OffsetFit& to) {
  const auto excess_ns = [&](const ClockMap::Point& limit) {
    return from.map(limit.time_ns) - to.map(limit.time_ns + limit.offset_ns);
  };
  return std::ranges::all_of(evidence.at_most,
                             [&](const auto& limit) { return excess_ns(limit) <= from.below_ns + to.above_ns; }) &&
         std::ranges::all_of(evidence.at_least,
                             [&](const auto& limit) { return -excess_ns(limit) <= from.above_ns + to.below_ns; });
}

class ClockGraph {
 public:
  ClockGraph(const std::vector<GraphClock>& clocks, const std::vector<ClockLink>& links)
      : clocks_(clocks), links_(links), fits_(links.size()), nodes_(clocks.size()) {
    ParallelFor(links.size(), [&](size_t i) {
      const ClockLink& link = links[i];
      if (link.evidence.at_most.empty()) return absl::OkStatus();
      // It may be followed in either direction, so it has to cover both clocks' periods.
      const ClockMap back(-std::ranges::min(link.evidence.at_most, {}, &ClockMap::Point::offset_ns).offset_ns);
      fits_[i] = FitOffset(link.evidence, clocks[link.from].period.With(clocks[link.to].period.On(back)));
      return absl::OkStatus();
    }).IgnoreError();
    for (size_t i = 0; i < links.size(); ++i) {
      nodes_[links[i].from].links.push_back(i);
      nodes_[links[i].to].links.push_back(i);
    }
  }

  std::vector<Correction> Solve() {
    for (size_t i = 0; i < clocks_.size(); ++i) {
      // A chain replaces a known bound only if it is less than half as wide.
      if (const std::optional<int64_t>& bound_ns = clocks_[i].bound_ns) Relax(i, *bound_ns / 2, -1);
    }
    GrowShortestPaths();
    // Clocks that are tied only to each other should at least agree with each other.
    for (size_t i = 0; i < clocks_.size(); ++i) {
      if (nodes_[i].settled) continue;
      Relax(i, 0, -1);
      GrowShortestPaths();
    }
    for (size_t i = 0; i < links_.size(); ++i) CrossCheck(i);
    std::vector<Correction> corrections(clocks_.size());
    for (const int i : order_) corrections[i] = CorrectionOf(i);
    return corrections;
  }

 private:
  struct Node {
    std::vector<int> links;
    std::optional<int64_t> cost_ns;
    int link = -1;  // To its parent.
    int parent = -1;
    int root = -1;
    int depth = 0;
    bool settled = false;
    bool contradicted = false;
    bool corrected = false;
    OffsetFit fit;
  };

  int OtherEnd(int link, int clock) const { return links_[link].from + links_[link].to - clock; }
  bool TwoSided(int link) const {
    return !links_[link].evidence.at_most.empty() && !links_[link].evidence.at_least.empty();
  }

  void Relax(int clock, int64_t cost_ns, int link) {
    Node& node = nodes_[clock];
    if (node.settled || (node.cost_ns && *node.cost_ns <= cost_ns)) return;
    node.cost_ns = cost_ns;
    node.link = link;
    queue_.emplace(-cost_ns, -clock);
  }

  // Dijkstra's search, for the chains with the narrowest bounds.
  void GrowShortestPaths() {
    while (!queue_.empty()) {
      const int clock = -queue_.top().second;
      queue_.pop();
      Node& node = nodes_[clock];
      if (std::exchange(node.settled, true)) continue;
      order_.push_back(clock);
      if (node.link < 0) {
        node.root = clock;
        node.fit.below_ns = node.fit.above_ns = node.fit.noise_ns = clocks_[clock].bound_ns.value_or(0);
      } else if (const std::optional<OffsetFit>& fit = fits_[node.link]) {
        node.parent = OtherEnd(node.link, clock);
        const Node& parent = nodes_[node.parent];
        node.root = parent.root;
        node.depth = parent.depth + 1;
        node.fit = (links_[node.link].from == clock ? *fit : fit->Inverse()).Then(parent.fit);
      }
      for (const int link : node.links) {
        if (const std::optional<OffsetFit>& fit = fits_[link]) {
          Relax(OtherEnd(link, clock), node.fit.bound_ns() + fit->bound_ns(), link);
        }
      }
    }
  }

  bool Anchored(int clock) const { return clocks_[nodes_[clock].root].bound_ns.has_value(); }

  // If a link disagrees with the chains of its two clocks, any link of that cycle may be the false one. A link that
  // disagrees with itself is false, and says nothing of the others.
  void CrossCheck(int link) {
    int a = links_[link].from, b = links_[link].to;
    if (TwoSided(link) && !fits_[link]) return;
    if (nodes_[a].root != nodes_[b].root && !(Anchored(a) && Anchored(b))) return;
    if (LimitsHold(links_[link].evidence, nodes_[a].fit, nodes_[b].fit)) return;
    while (a != b) {
      if (nodes_[a].depth < nodes_[b].depth) std::swap(a, b);
      if (nodes_[a].parent < 0) break;
      nodes_[a].contradicted = true;
      a = nodes_[a].parent;
    }
  }

  // Must have been called for the clock's parent.
  Correction CorrectionOf(int clock) {
    Node& node = nodes_[clock];
    if (node.parent >= 0) node.contradicted |= nodes_[node.parent].contradicted;
    if (clocks_[clock].bound_ns && (node.parent < 0 || node.contradicted)) return {Correction::kNothingBetter};
    if (node.contradicted) return {Correction::kContradicted};
    if (node.parent < 0) {
      const auto contradictory = [&](int link) { return TwoSided(link) && !fits_[link]; };
      return {std::ranges::any_of(node.links, contradictory) ? Correction::kContradicted : Correction::kUnconnected};
    }
    const OffsetFit& fit = node.fit;
    const int64_t least_ns = std::ranges::min(fit.map.points(), {}, &ClockMap::Point::offset_ns).offset_ns;
    const int64_t most_ns = std::ranges::max(fit.map.points(), {}, &ClockMap::Point::offset_ns).offset_ns;
    node.corrected = most_ns > std::min(fit.noise_ns, fit.below_ns) ||
                     -least_ns > std::min(fit.noise_ns, fit.above_ns) ||
                     (!nodes_[node.parent].corrected && !LimitsHold(links_[node.link].evidence, {}, {}));
    const Correction::Outcome outcome = Anchored(clock) ? Correction::kBounded : Correction::kUnconnected;
    if (node.corrected) return {outcome, fit.map, fit.bound_ns()};
    return {outcome, ClockMap(), std::max(most_ns + fit.above_ns, fit.below_ns - least_ns)};
  }

  const std::vector<GraphClock>& clocks_;
  const std::vector<ClockLink>& links_;
  std::vector<std::optional<OffsetFit>> fits_;  // By link.
  std::vector<Node> nodes_;
  std::vector<int> order_;  // Parents before their children.
  std::priority_queue<std::pair<int64_t, int>> queue_;
};

}  // namespace

std::vector<Correction> CorrectClocks(const std::vector<GraphClock>& clocks, const std::vector<ClockLink>& links) {
  return ClockGraph(clocks, links).Solve();
}

}  // namespace ndtrace
