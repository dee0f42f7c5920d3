#include "daemon/timeline/mesh/traffic.h"

#include <algorithm>
#include <set>

#include "absl/strings/match.h"
#include "base/statistics.h"

namespace ndtrace {
namespace {

constexpr size_t kSampledSteps = 4;
// Gradients are not reduced during a forward pass, which is about a third of a step's compute.
constexpr double kForwardShare = 0.25;
// Part of a step tells activations from gradients only if each kind of pass has this share of its compute.
constexpr double kLeastPassShare = 0.2;
// Flattening and scaling gradients after a backward pass costs less than this share of the pass.
constexpr double kEpilogueShare = 0.05;
// All-to-alls are in a row if less than this share of their mean distance lies between them.
constexpr double kInARow = 0.1;

bool Reduces(int function) {
  return function == pb::FUNCTION_ALL_REDUCE || function == pb::FUNCTION_REDUCE_SCATTER ||
         function == pb::FUNCTION_REDUCE;
}

class StepTraffic {
 public:
  // A `fragment` is neither a step nor a repetition, but all there is.
  StepTraffic(const RecordedJob& job, const Rank& rank, bool fragment, double weight, RankTraffic& traffic)
      : job_(job), rank_(rank), fragment_(fragment), weight_(weight), traffic_(traffic) {}

  void Add(const Span& span, const Declaration& declared, std::span<const SpanOperation> operations) {
    const bool backward = IsBackward(span, declared);
    saw_backward_ |= backward;
    if (!span.communicates()) return AddCompute(span, declared, backward);
    traffic_.unexplained_transfers |= !backward && IsUnexplainedTransfer(rank_, span, operations);
    traffic_.communication_kernels += span.count();
    traffic_.unattributed_kernels += operations.empty();
    if (operations.empty()) return;
    const auto found = rank_.group_of.find(operations.front().communicator);
    if (found == rank_.group_of.end()) return;
    const int group = found->second;
    GroupTraffic& counts = traffic_.groups[group];
    const bool early = traffic_.whole_steps ? !saw_backward_ : !backward;
    if (IsAllToAll(operations, job_.groups[group], rank_.rank)) {
      if (std::ranges::none_of(operations, &SpanOperation::large)) return;
      const auto differs = [&](const SpanOperation& each) { return each.bytes != operations.front().bytes; };
      counts.all_to_alls += weight_;
      counts.uneven_all_to_alls += std::ranges::any_of(operations, differs) ? weight_ : 0;
      all_to_alls_[group].push_back({busy_ns_, operations.front().bytes, pass_changes_, !saw_backward_});
      return;
    }
    for (const SpanOperation& operation : operations) {
      if (!operation.large()) continue;
      if (Reduces(operation.function)) {
        std::vector<Reduction>& seen = reductions_[group];
        seen.insert(seen.end(), span.count(), {busy_ns_, since_backward_ns_, early, span.mostly_hidden()});
      } else if (operation.function == pb::FUNCTION_ALL_GATHER) {
        (early ? counts.forward_gathers : counts.backward_gathers) += weight_ * span.count();
      } else if (IsPointToPoint(operation.function)) {
        const bool sends = operation.function == pb::FUNCTION_SEND;
        const std::pair peer(group, job_.groups[group].member(operation.peer_rank()));
        events_.push_back({sends ? PipelineEvent::kSend : PipelineEvent::kReceive, group, peer.second});
        traffic_.peers[peer].sends += sends ? weight_ : 0;
        if (traffic_.whole_steps) traffic_.sends_first.try_emplace(group, sends);
        (sends ? sent_ : received_).insert(peer);
        // A pipeline's transfers come between passes, from the thread that runs the schedule.
        if (!span.has(Span::kAutograd) && declared.pass_range < 0) in_backward_ = false;
        if (span.has(Span::kAutograd)) used_by_autograd_.insert(group);
      }
    }
  }

  // Gives the number of backward passes.
  int Finish() {
    EndTransferBatch();
    for (const auto& [group, seen] : reductions_) {
      saw_backward_ ? CountReductionsByPass(seen, traffic_.groups[group])
                    : CountReductionsByGaps(seen, traffic_.groups[group]);
    }
    for (const auto& [group, seen] : all_to_alls_) CountAllToAllPatterns(seen, traffic_.groups[group]);
    for (const auto& [group, count] : exchanges_) {
      // Sequence shards exchange in backward passes too. Where that cannot be seen, a pipeline still gives itself away
      // in each whole step with lone transfers.
      GroupTraffic& counts = traffic_.groups[group];
      if (used_by_autograd_.contains(group) || (traffic_.whole_steps && !saw_autograd_)) {
        counts.exchanges += count;
      } else {
        (saw_autograd_ && !fragment_ ? counts.stage_transfers : counts.unclear_exchanges) += count;
      }
    }
    if (std::ranges::count(events_, PipelineEvent::kSend, &PipelineEvent::kind) > 0)
      traffic_.last_step = std::move(events_);
    return backward_passes_;
  }

 private:
  // Times here are amounts of compute.
  struct Reduction {
    int64_t at_ns;
    int64_t since_backward_ns;
    bool early;
    bool hidden;
  };
  struct AllToAll {
    int64_t at_ns;
    uint64_t bytes;
    int pass;
    bool early;
  };

  void AddCompute(const Span& span, const Declaration& declared, bool backward) {
    if (span.kernels == 0) return;
    EndTransferBatch();
    busy_ns_ += span.busy_ns;
    if (backward || span.kind != Span::kOptimizer) {
      const PipelineEvent::Kind kind = backward ? PipelineEvent::kBackward : PipelineEvent::kForward;
      if (events_.empty() || events_.back().kind != kind)
        events_.push_back({.kind = kind, .start_ns = JobTime{span.start_ns}});
      events_.back().busy_ns += span.busy_ns;
    }
    pass_changes_ += std::exchange(computed_backward_, backward) != backward;
    saw_autograd_ |= span.has(Span::kAutograd);
    since_backward_ns_ = backward ? 0 : since_backward_ns_ + span.busy_ns;
    if (backward || span.kind != Span::kOptimizer) (backward ? backward_ns_ : forward_ns_) += span.busy_ns;
    const bool new_range = std::exchange(pass_range_, declared.pass_range) != declared.pass_range;
    backward_passes_ += backward && (!in_backward_ || new_range);
    in_backward_ = backward;
  }

  void CountReductionsByPass(std::span<const Reduction> seen, GroupTraffic& counts) const {
    // Where the step's beginning is unknown, a forward pass shows as compute after the last backward work.
    const double least_ns = traffic_.whole_steps ? 0 : kEpilogueShare * Share(backward_ns_, backward_passes_);
    const auto early = std::ranges::count_if(seen, [&](const Reduction& each) {
      return each.early && static_cast<double>(each.since_backward_ns) >= least_ns;
    });
    const bool passes_were_seen = Share(std::min(forward_ns_, backward_ns_), busy_ns_) >= kLeastPassShare;
    // A fragment's forward work may be too short to have met one.
    const bool would_have_met_one = !fragment_ || early > 0 || forward_ns_ > Share(backward_ns_, seen.size());
    const bool clear = traffic_.whole_steps || (passes_were_seen && would_have_met_one && early != 1);
    counts.forward_reductions += clear ? weight_ * early : 0;
    (clear ? counts.backward_reductions : counts.unclear_reductions) += weight_ * (seen.size() - (clear ? early : 0));
  }

  void CountReductionsByGaps(std::span<const Reduction> seen, GroupTraffic& counts) const {
    // A repetition may begin anywhere in the step, so its two ends make one gap.
    const int64_t before_ns = seen.front().at_ns, after_ns = busy_ns_ - seen.back().at_ns;
    int64_t gap_ns = traffic_.whole_steps ? std::max(before_ns, after_ns) : before_ns + after_ns;
    for (size_t i = 1; i < seen.size(); ++i) gap_ns = std::max(gap_ns, seen[i].at_ns - seen[i - 1].at_ns);
    const double count = weight_ * seen.size();
    // XLA may leave all the weights' gradients for the end of a step, which makes a long gap too.
    const bool in_forward = traffic_.whole_steps && seen.size() >= 2 && seen[0].at_ns > 0 &&
                            Share(seen[1].at_ns, busy_ns_) < kForwardShare && !seen[0].hidden && !seen[1].hidden;
    if (busy_ns_ == 0 || (Share(gap_ns, busy_ns_) >= kForwardShare && !in_forward)) {
      // With neither a backward pass nor an optimizer, nothing says that there are gradients at all.
      (traffic_.whole_steps ? counts.bunched_reductions : counts.unclear_reductions) += count;
    } else {
      // Sharded gradients may be reduced in every microbatch, but beside the compute, not in its way.
      const bool exposed = 2 * std::ranges::count(seen, true, &Reduction::hidden) < seen.size();
      (exposed ? counts.spread_reductions : counts.unclear_reductions) += count;
    }
  }

  void CountAllToAllPatterns(std::span<const AllToAll> seen, GroupTraffic& counts) const {
    std::map<size_t, size_t> runs;  // How many there are of each length.
    for (size_t first = 0, end = 1; first < seen.size(); ++end) {
      const bool in_a_row = end < seen.size() && seen[end].pass == seen[end - 1].pass &&
                            Share(seen[end].at_ns - seen[end - 1].at_ns, busy_ns_) * seen.size() < kInARow;
      if (in_a_row) continue;
      ++runs[end - std::exchange(first, end)];
    }
    const bool one_size = std::ranges::count(seen, seen.front().bytes, &AllToAll::bytes) == seen.size();
    // Embedding tables are looked up with one all-to-all, and experts take two: there and back.
    if (runs[1] == seen.size() && one_size && seen.size() >= 4 && seen[1].early) {
      counts.padded_all_to_alls += weight_ * seen.size();
    }
    if (runs[1] == runs[3] && 4 * runs[3] == seen.size()) counts.attention_all_to_alls += weight_ * seen.size();
  }

  void EndTransferBatch() {
    const bool lone = sent_.empty() || received_.empty();
    for (const auto& peer : sent_) traffic_.peers[peer].send_batches += weight_;
    sent_.merge(received_);
    for (const auto& peer : sent_) {
      (lone ? traffic_.groups[peer.first].stage_transfers : exchanges_[peer.first]) += weight_;
    }
    sent_.clear();
    received_.clear();
  }

  const RecordedJob& job_;
  const Rank& rank_;
  const bool fragment_;
  const double weight_;
  RankTraffic& traffic_;
  std::map<int, std::vector<Reduction>> reductions_;
  std::map<int, std::vector<AllToAll>> all_to_alls_;
  std::vector<PipelineEvent> events_;
  std::map<int, double> exchanges_;
  std::set<int> used_by_autograd_;
  std::set<std::pair<int, GlobalRank>> sent_, received_;
  int64_t busy_ns_ = 0, forward_ns_ = 0, backward_ns_ = 0, since_backward_ns_ = 0;
  int32_t pass_range_ = -1;
  int backward_passes_ = 0;
  int pass_changes_ = 0;  // Between forward and backward work.
  bool saw_backward_ = false, saw_autograd_ = false, in_backward_ = false, computed_backward_ = false;
};

}  // namespace

GroupTraffic& GroupTraffic::operator+=(const GroupTraffic& other) {
  for (const auto count :
       {&GroupTraffic::forward_reductions, &GroupTraffic::backward_reductions, &GroupTraffic::spread_reductions,
        &GroupTraffic::bunched_reductions, &GroupTraffic::unclear_reductions, &GroupTraffic::forward_gathers,
        &GroupTraffic::backward_gathers, &GroupTraffic::all_to_alls, &GroupTraffic::uneven_all_to_alls,
        &GroupTraffic::padded_all_to_alls, &GroupTraffic::attention_all_to_alls, &GroupTraffic::exchanges,
        &GroupTraffic::unclear_exchanges, &GroupTraffic::stage_transfers}) {
    this->*count += other.*count;
  }
  return *this;
}

bool IsUnexplainedTransfer(const Rank& rank, const Span& span, std::span<const SpanOperation> operations) {
  return span.communicates() && operations.empty() && absl::StrContains(rank.name(span.name), "SendRecv");
}

bool IsAllToAll(std::span<const SpanOperation> operations, const Group& group, GlobalRank own_rank) {
  int sends = 0, with_data = 0;
  bool to_self = false, keeps_data = false;
  for (const SpanOperation& operation : operations) {
    if (operation.function == pb::FUNCTION_ALL_TO_ALL) return true;
    with_data += operation.bytes > 0;
    if (operation.function != pb::FUNCTION_SEND) continue;
    ++sends;
    if (group.member(operation.peer_rank()) == own_rank) to_self = true, keeps_data = operation.bytes > 0;
  }
  if (with_data == 2 && !keeps_data) return false;
  if (to_self) return true;
  // A pipeline stage may send to both its neighbours at once.
  return group.size() > 3 && sends == group.size() - 1 && operations.size() == 2 * sends &&
         std::ranges::count(operations, operations.front().peer, &SpanOperation::peer) == 2;
}

RankTraffic MeasureTraffic(const RecordedJob& job, const Rank& rank, const Digest& digest,
                           std::span<const Declaration> declarations, const StepBounds& bounds) {
  // The last steps are the furthest from the job's set-up.
  std::span<const StepBounds::Step> steps = bounds.steps;
  const StepBounds::Step everything{0, static_cast<uint32_t>(digest.spans.size())};
  steps =
      steps.empty() ? std::span(&everything, 1) : steps.last(std::clamp<size_t>(steps.size() - 1, 1, kSampledSteps));
  RankTraffic traffic{.has_steps = !bounds.steps.empty(),
                      .whole_steps = !bounds.steps.empty() && bounds.known_to_be_whole};
  std::vector<int> backward_passes;
  for (const StepBounds::Step& step : steps) {
    StepTraffic counter(job, rank, bounds.steps.empty(), 1.0 / static_cast<double>(steps.size()), traffic);
    const uint32_t first = step.before && !step.before->is_only_a_pause() ? step.before->end_span : step.first_span;
    ForEachSpan(digest, first, step.end_span, [&](uint32_t span, std::span<const SpanOperation> operations) {
      counter.Add(digest.spans[span], declarations[span], operations);
    });
    backward_passes.push_back(counter.Finish());
  }
  traffic.backward_passes = Median(backward_passes);
  return traffic;
}

}  // namespace ndtrace
