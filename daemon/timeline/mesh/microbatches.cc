#include "daemon/timeline/mesh/microbatches.h"

#include <algorithm>
#include <cmath>

#include "base/statistics.h"

namespace ndtrace {
namespace {

// The weights' half of a backward pass is well over this share of the whole, and gradient hooks are well under it.
constexpr double kLeastWeightsShare = 0.15;

// What one step of a stage shows of its schedule. A batch is the sends with no pass between them.
struct StageSummary {
  int sends = 0;
  int batches = 0;
  int forward_batches = 0;  // Those that follow a forward pass.
  int first_batch_sends = 0;
  std::map<int, int> sends_to;     // By stage.
  bool sends_activations = false;  // Before any backward work.
  bool alternates = false;         // Forward passes run between backward ones.
  std::optional<JobTime> first_backward_ns;
  int64_t backward_ns = 0;
  int64_t backward_after_last_send_ns = 0;
};

StageSummary Summarize(const RankTraffic& traffic, std::span<const GroupUse> uses, const Mesh& mesh) {
  StageSummary stage;
  const auto is_send = [&](const PipelineEvent& event) {
    return event.kind == PipelineEvent::kSend && uses[event.group].pipeline;
  };
  int64_t forward_ns = 0;
  for (const PipelineEvent& event : traffic.last_step) {
    stage.sends += is_send(event);
    (event.kind == PipelineEvent::kBackward ? stage.backward_ns : forward_ns) += event.busy_ns;
  }
  const double forward_for_send_ns = Share(forward_ns, stage.sends);
  int64_t since_send_ns = 0, forward_since_send_ns = 0, forward_since_backward_ns = 0, between_backward_ns = 0;
  for (const PipelineEvent& event : traffic.last_step) {
    since_send_ns += event.busy_ns;
    if (event.kind == PipelineEvent::kForward) {
      forward_since_send_ns += event.busy_ns, forward_since_backward_ns += event.busy_ns;
    } else if (event.kind == PipelineEvent::kBackward) {
      between_backward_ns += stage.first_backward_ns ? forward_since_backward_ns : 0;
      forward_since_backward_ns = 0;
      stage.first_backward_ns = stage.first_backward_ns.value_or(event.start_ns);
      stage.backward_after_last_send_ns += event.busy_ns;
    } else if (is_send(event)) {
      // Making a tensor contiguous, or the first gradient, is no pass.
      stage.batches += stage.batches == 0 || since_send_ns > forward_for_send_ns / 16;
      stage.first_batch_sends += stage.batches == 1;
      const bool follows_forward = forward_since_send_ns > forward_for_send_ns / 2;
      stage.forward_batches += follows_forward;
      stage.sends_activations |= follows_forward && !stage.first_backward_ns;
      ++stage.sends_to[event.peer == kNoRank ? -1 : mesh.Coordinate(event.peer, kPp)];
      since_send_ns = forward_since_send_ns = stage.backward_after_last_send_ns = 0;
    }
  }
  stage.alternates = between_backward_ns > forward_for_send_ns / 2;
  return stage;
}

// With m microbatches, the first stage sends m times if it has one chunk, 2m times in a V, and (2v - 1)m times if its v
// chunks loop. Only with several chunks does the last stage send activations.
Microbatching CountFromBothEnds(StageSummary first, const StageSummary& last, int stages) {
  const int tensors = first.sends % first.first_batch_sends == 0 ? first.first_batch_sends : 1;
  const int sends = first.sends / tensors;
  Microbatching found{first.batches, 1, {.tensors_per_transfer = tensors}};
  Schedule& schedule = found.schedule;
  if (last.sends_activations) {
    // Two stages have one link either way, but the stage with the loss begins the backward passes.
    schedule.v_shaped =
        stages > 2 ? !first.sends_to.contains(stages - 1) : first.first_backward_ns < last.first_backward_ns;
    const int forward_passes = schedule.v_shaped ? sends
                               : stages > 2      ? first.sends_to[1] / tensors
                                                 : first.forward_batches;
    found.microbatches = schedule.v_shaped ? sends / 2 : 2 * forward_passes - sends;
    if (found.microbatches <= 0 || forward_passes % found.microbatches != 0) return {};
    found.chunks = forward_passes / found.microbatches;
  }
  const double backward_pass_ns = Share(last.backward_ns, found.microbatches * found.chunks);
  // DualPipe runs a forward and a backward pass as a pair, and then sends both results.
  if (schedule.v_shaped && last.batches * tensors < 0.9 * last.sends) {
    schedule.kind = Schedule::kDualPipe;
  } else if (Share(last.backward_after_last_send_ns, backward_pass_ns) >= kLeastWeightsShare) {
    schedule.kind = Schedule::kZeroBubble;
  } else if (found.chunks > 1 && !schedule.v_shaped) {
    schedule.kind = last.alternates || found.microbatches <= stages ? Schedule::kInterleaved : Schedule::kLoopedBfs;
  } else if (found.chunks == 1 && found.microbatches > 1) {
    schedule.kind = last.alternates ? Schedule::k1F1B : Schedule::kGpipe;
  }
  return found;
}

// For captures that lack one end of the pipeline, or show no backward passes.
// With m microbatches and v model chunks, each stage runs m * v backward passes. The first sends as many tensors
// forwards, and m * (v - 1) backwards to the last, which mirrors it. Gives microbatches and chunks, or zeros: a stage
// in the middle sends the same whether or not the pipeline is interleaved.
std::pair<int, int> CountOnStage(const RankTraffic& traffic, std::span<const GroupUse> uses, GlobalRank rank,
                                 const Mesh& mesh) {
  const int passes = traffic.backward_passes;
  double forwards = 0, backwards = 0, sends = 0;
  bool is_first = mesh.Coordinate(rank, kPp) == 0;
  for (const auto& [key, counts] : traffic.peers) {
    if (!uses[key.first].pipeline) continue;
    is_first &= key.second >= 0;
    (key.second >= 0 && mesh.Coordinate(key.second, kPp) == 1 ? forwards : backwards) += counts.send_batches;
    sends += counts.sends;
  }
  // This holds only where each transfer is one tensor, but needs no names for the peers. With two stages they are one.
  if (const int fewer = 2 * passes - std::lround(sends); fewer > 0 && fewer <= passes && passes % fewer == 0) {
    if (!is_first || mesh.size(kPp) == 2) return {fewer, passes / fewer};
  }
  const int microbatches = std::lround(forwards - backwards);
  if (!is_first || microbatches <= 0) return {};
  return {microbatches, std::lround(forwards / microbatches)};
}

}  // namespace

Microbatching FindMicrobatching(const RecordedJob& job, const Mesh& mesh, std::span<const RankTraffic> traffic,
                                std::span<const GroupUse> uses) {
  const bool pipelined = std::ranges::any_of(uses, &GroupUse::pipeline);
  const auto summary_of = [&](int stage) -> std::optional<StageSummary> {
    for (const Rank& rank : job.ranks) {
      if (mesh.Coordinate(rank.rank, kPp) != stage) continue;
      StageSummary summary = Summarize(traffic[rank.index], uses, mesh);
      if (summary.sends > 0 && summary.first_backward_ns && !summary.sends_to.contains(-1)) return summary;
    }
    return std::nullopt;
  };
  if (pipelined && mesh.known(kPp) && mesh.size(kPp) > 1) {
    const std::optional<StageSummary> first = summary_of(0), last = summary_of(mesh.size(kPp) - 1);
    if (first && last) return CountFromBothEnds(*first, *last, mesh.size(kPp));
  }
  std::vector<std::pair<int, int>> counted, counted_first;
  for (const Rank& rank : job.ranks) {
    const RankTraffic& own = traffic[rank.index];
    std::pair<int, int> count(own.unexplained_transfers ? 0 : own.backward_passes, 1);
    if (pipelined) count = CountOnStage(own, uses, rank.rank, mesh);
    if (count.first > 0) (mesh.Coordinate(rank.rank, kPp) == 0 ? counted_first : counted).push_back(count);
  }
  std::vector<std::pair<int, int>>& counts = counted_first.empty() ? counted : counted_first;
  if (counts.empty()) return {};
  std::ranges::sort(counts);
  const auto [microbatches, chunks] = counts[(counts.size() - 1) / 2];
  return {microbatches, chunks, {.kind = chunks > 1 ? Schedule::kInterleaved : Schedule::kUnknown}};
}

}  // namespace ndtrace
