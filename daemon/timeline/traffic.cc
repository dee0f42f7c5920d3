#include "daemon/timeline/traffic.h"

#include <algorithm>
#include <set>

#include "base/statistics.h"

namespace ndtrace {
namespace {

constexpr size_t kSampledSteps = 4;
// Gradients are not reduced during a forward pass, which is about a third of a step's compute.
constexpr double kForwardShare = 0.25;

bool Reduces(int function) {
  return function == pb::FUNCTION_ALL_REDUCE || function == pb::FUNCTION_REDUCE_SCATTER ||
         function == pb::FUNCTION_REDUCE;
}

class StepTraffic {
 public:
  StepTraffic(const Timeline& timeline, const Rank& rank, double weight, RankTraffic& traffic)
      : timeline_(timeline), rank_(rank), weight_(weight), traffic_(traffic) {}

  void Add(const Span& span, const Declaration& declared, std::span<const SpanOperation> operations) {
    const bool backward = IsBackward(span, declared);
    saw_backward_ |= backward;
    if (!span.communicates()) {
      if (span.kernels == 0) return;
      EndBurst();
      busy_ns_ += span.busy_ns;
      const bool new_range = std::exchange(pass_range_, declared.pass_range) != declared.pass_range;
      backward_passes_ += backward && (!in_backward_ || new_range);
      in_backward_ = backward;
      return;
    }
    if (operations.empty()) return;
    const auto found = rank_.group_of.find(operations.front().communicator);
    if (found == rank_.group_of.end()) return;
    const int group = found->second;
    GroupTraffic& counts = traffic_.groups[group];
    if (IsAllToAll(operations, timeline_.groups[group], rank_.rank)) {
      if (std::ranges::none_of(operations, &SpanOperation::large)) return;
      const auto differs = [&](const SpanOperation& each) { return each.bytes != operations.front().bytes; };
      counts.all_to_alls += weight_;
      counts.uneven_all_to_alls += std::ranges::any_of(operations, differs) ? weight_ : 0;
      return;
    }
    for (const SpanOperation& operation : operations) {
      if (!operation.large()) continue;
      if (Reduces(operation.function)) {
        Reductions& seen = reductions_[group];
        ++(saw_backward_ ? seen.late : seen.early);
        seen.longest_gap_ns = std::max(seen.longest_gap_ns, busy_ns_ - std::exchange(seen.last_ns, busy_ns_));
        seen.hidden += 2 * span.hidden_ns > span.duration_ns;
      } else if (operation.function == pb::FUNCTION_ALL_GATHER) {
        (saw_backward_ ? counts.late_gathers : counts.early_gathers) += weight_;
      } else if (IsPointToPoint(operation.function)) {
        const bool sends = operation.function == pb::FUNCTION_SEND;
        const std::pair peer(group, timeline_.groups[group].member(operation.peer));
        traffic_.peers[peer].sends += sends ? weight_ : 0;
        traffic_.sends_first.try_emplace(group, sends);
        (sends ? sent_ : received_).insert(peer);
        // A pipeline's transfers come between passes, from the thread that runs the schedule.
        if (!span.has(Span::kAutograd) && declared.pass_range < 0) in_backward_ = false;
      }
    }
  }

  // Gives the number of backward passes.
  int Finish() {
    EndBurst();
    for (const auto& [group, seen] : reductions_) {
      GroupTraffic& counts = traffic_.groups[group];
      const double count = weight_ * (seen.early + seen.late);
      const int64_t gap_ns = std::max(seen.longest_gap_ns, busy_ns_ - seen.last_ns);
      if (saw_backward_) {
        counts.early_reductions += weight_ * seen.early;
        counts.late_reductions += weight_ * seen.late;
      } else if (Share(gap_ns, busy_ns_) >= kForwardShare) {
        counts.bunched_reductions += count;
      } else {
        // Sharded gradients may be reduced in every microbatch, but beside the compute, not in its way.
        (2 * seen.hidden < seen.early ? counts.spread_reductions : counts.unclear_reductions) += count;
      }
    }
    return backward_passes_;
  }

 private:
  struct Reductions {
    int early = 0, late = 0, hidden = 0;
    int64_t last_ns = 0, longest_gap_ns = 0;  // In compute time.
  };

  void EndBurst() {
    const bool lone = sent_.empty() || received_.empty();
    for (const auto& peer : sent_) traffic_.peers[peer].send_bursts += weight_;
    sent_.merge(received_);
    for (const auto& peer : sent_) {
      (lone ? traffic_.groups[peer.first].lone_transfers : traffic_.groups[peer.first].exchanges) += weight_;
    }
    sent_.clear();
    received_.clear();
  }

  const Timeline& timeline_;
  const Rank& rank_;
  const double weight_;
  RankTraffic& traffic_;
  std::map<int, Reductions> reductions_;
  std::set<std::pair<int, int>> sent_, received_;
  int64_t busy_ns_ = 0;
  int32_t pass_range_ = -1;
  int backward_passes_ = 0;
  bool saw_backward_ = false, in_backward_ = false;
};

}  // namespace

GroupTraffic& GroupTraffic::operator+=(const GroupTraffic& other) {
  for (const auto count :
       {&GroupTraffic::early_reductions, &GroupTraffic::late_reductions, &GroupTraffic::spread_reductions,
        &GroupTraffic::bunched_reductions, &GroupTraffic::unclear_reductions, &GroupTraffic::early_gathers,
        &GroupTraffic::late_gathers, &GroupTraffic::all_to_alls, &GroupTraffic::uneven_all_to_alls,
        &GroupTraffic::exchanges, &GroupTraffic::lone_transfers}) {
    this->*count += other.*count;
  }
  return *this;
}

bool IsAllToAll(std::span<const SpanOperation> operations, const Group& group, int own_rank) {
  int sends = 0;
  for (const SpanOperation& operation : operations) {
    if (operation.function == pb::FUNCTION_ALL_TO_ALL) return true;
    if (operation.function != pb::FUNCTION_SEND) continue;
    if (group.member(operation.peer) == own_rank) return true;
    ++sends;
  }
  // A pipeline stage may send to both its neighbours at once.
  return group.size() > 3 && sends == group.size() - 1 && operations.size() == 2 * sends &&
         std::ranges::count(operations, operations.front().peer, &SpanOperation::peer) == 2;
}

RankTraffic MeasureTraffic(const Timeline& timeline, const Rank& rank, const Digest& digest,
                           std::span<const Declaration> declarations, const StepBounds& bounds) {
  // The last steps are the furthest from the job's set-up.
  std::span<const StepBounds::Step> steps = bounds.steps;
  const StepBounds::Step everything{0, static_cast<uint32_t>(digest.spans.size())};
  steps =
      steps.empty() ? std::span(&everything, 1) : steps.last(std::clamp<size_t>(steps.size() - 1, 1, kSampledSteps));
  RankTraffic traffic;
  std::vector<int> backward_passes;
  for (const StepBounds::Step& step : steps) {
    StepTraffic counter(timeline, rank, 1.0 / static_cast<double>(steps.size()), traffic);
    ForEachSpan(digest, step.first_span, step.end_span, [&](uint32_t span, std::span<const SpanOperation> operations) {
      counter.Add(digest.spans[span], declarations[span], operations);
    });
    backward_passes.push_back(counter.Finish());
  }
  traffic.backward_passes = Median(backward_passes);
  return traffic;
}

}  // namespace ndtrace
