#include "daemon/timeline/phases/labels.h"

#include <algorithm>

#include "daemon/timeline/job/ranges.h"
#include "daemon/timeline/mesh/traffic.h"
#include "daemon/timeline/phases/passes.h"

namespace ndtrace {
namespace {

Phase PlainPhase(const SpanOperation& operation) {
  constexpr std::array<Phase, kFunctions.size()> kByFunction = {
      Phase::kUnattributed, Phase::kAllReduce, Phase::kAllGather, Phase::kReduceScatter, Phase::kBroadcast,
      Phase::kReduce,       Phase::kSendRecv,  Phase::kSendRecv,  Phase::kAllToAll};
  if (operation.has(SpanOperation::kBarrier)) return Phase::kBarrier;
  // PyTorch's barrier reduces one float, and before version 2.5 one byte.
  const bool could_be_barrier = operation.function == pb::FUNCTION_ALL_REDUCE &&
                                operation.bytes == operation.element_bytes &&
                                (operation.bytes == 4 || operation.bytes == 1);
  if (could_be_barrier && !operation.has(SpanOperation::kNotBarrier)) return Phase::kBarrierOrScalar;
  return kByFunction[operation.function];
}

Phase PhaseOnAxis(Phase plain, const GroupRole& role) {
  struct Rule {
    Axis axis;
    Phase plain;
    Phase phase;
  };
  constexpr Rule kRules[] = {{kTp, Phase::kAllReduce, Phase::kTpAllReduce},
                             {kTp, Phase::kAllGather, Phase::kTpAllGather},
                             {kTp, Phase::kReduceScatter, Phase::kTpReduceScatter},
                             {kDp, Phase::kAllReduce, Phase::kGradsAllReduce},
                             {kDp, Phase::kAllGather, Phase::kParamsAllGather},
                             {kDp, Phase::kReduceScatter, Phase::kGradsReduceScatter},
                             {kEp, Phase::kAllToAll, Phase::kEpAllToAll}};
  if (role.embedding && plain == Phase::kAllReduce) return Phase::kEmbeddingGradsAllReduce;
  if (role.axis == kCp) return Phase::kCpExchange;
  for (const Rule& rule : kRules) {
    if (rule.axis == role.axis && rule.plain == plain) return rule.phase;
  }
  return plain;
}

// Bits for what a kernel transfers between stages.
enum Transfer { kSendsForward = 1, kReceivesForward = 2, kSendsBackward = 4, kReceivesBackward = 8, kEitherWay = 16 };

Phase PhaseOfTransfers(int transfers) {
  constexpr std::pair<int, Phase> kNamed[] = {{kSendsForward, Phase::kForwardSend},
                                              {kReceivesForward, Phase::kForwardRecv},
                                              {kSendsBackward, Phase::kBackwardSend},
                                              {kReceivesBackward, Phase::kBackwardRecv},
                                              {kSendsForward | kReceivesBackward, Phase::kForwardSendBackwardRecv},
                                              {kSendsBackward | kReceivesForward, Phase::kBackwardSendForwardRecv},
                                              {kSendsForward | kReceivesForward, Phase::kForwardSendForwardRecv},
                                              {kSendsBackward | kReceivesBackward, Phase::kBackwardSendBackwardRecv}};
  for (const auto& [bits, phase] : kNamed) {
    if (bits == transfers) return phase;
  }
  return Phase::kForwardBackwardSendRecv;
}

int TransfersOf(const RecordedJob& job, const Layout& layout, const Rank& own,
                std::span<const SpanOperation> operations, std::span<const Match> matches) {
  const Mesh& mesh = layout.mesh;
  const int stages = mesh.size(kPp), stage = layout.stages[own.index];
  int transfers = 0;
  for (size_t i = 0; i < operations.size() && stages > 1; ++i) {
    if (!IsPointToPoint(operations[i].function) || matches[i].group < 0) continue;
    const Group& group = job.groups[matches[i].group];
    const bool sends = operations[i].function == pb::FUNCTION_SEND;
    // A peer that was not recorded has no known rank, but its place in a pipeline's own communicator is its stage.
    const bool by_place = matches[i].peer < 0 && group.size() == stages && group.member(CommRank{stage}) == own.rank;
    if (matches[i].peer < 0 && !by_place) continue;
    const int other = by_place ? operations[i].peer : mesh.Coordinate(matches[i].peer, kPp);
    if (other == stage) continue;
    const int from = sends ? stage : other, to = sends ? other : stage;
    const bool forward = layout.chunks > 1 ? to == (from + 1) % stages : to > from;
    if (layout.chunks > 1 && (stages == 2 || layout.schedule.v_shaped)) transfers |= kEitherWay;
    transfers |= forward ? (sends ? kSendsForward : kReceivesForward) : (sends ? kSendsBackward : kReceivesBackward);
  }
  return transfers;
}

void LabelCommunication(const RecordedJob& job, const Layout& layout, const Rank& own, size_t index,
                        RankTimeline& rank) {
  const Span& span = rank.digest.spans[index];
  const std::span<const SpanOperation> operations = rank.OperationsOf(index);
  const std::span<const Match> matches = rank.MatchesOf(index);
  SpanLabel& label = rank.labels[index];
  label.phase = Phase::kUnattributed;
  label.source = Source::kObserved;
  if (operations.empty()) return;

  int64_t ready_ns = -kMaxTime;
  for (const Match& match : matches) {
    if (match.state == Match::kUnmatched || match.all_started_ns <= ready_ns) continue;
    label.matched = true;
    label.waited_for = match.waited_for;
    label.last_to_start = match.last_to_start;
    ready_ns = match.all_started_ns;
  }
  if (label.matched) label.wait_ns = std::clamp(ready_ns, span.start_ns, span.end_ns()) - span.start_ns;

  const size_t largest = std::ranges::max_element(operations, {}, &SpanOperation::bytes) - operations.begin();
  label.phase = PlainPhase(operations[largest]);
  if (operations[largest].has(SpanOperation::kInferredKernel)) label.source = Source::kInferred;
  if (matches[largest].group < 0) return;
  const Group& group = job.groups[matches[largest].group];
  const GroupRole& role = layout.group_roles[matches[largest].group];
  label.axis = role.axis;
  if (IsAllToAll(operations, group, own.rank)) {
    label.phase = Phase::kAllToAll;
  } else if (const int transfers = TransfersOf(job, layout, own, operations, matches); transfers != 0) {
    label.phase = PhaseOfTransfers(transfers);
    label.axis = kPp;
    label.source = Source::kInferred;
    return;
  }
  if (const Phase phase = PhaseOnAxis(label.phase, role); operations[largest].large() && phase != label.phase) {
    label.phase = phase;
    label.source = Source::kInferred;
  }
}

std::vector<ProjectedRange> ProjectRanges(const Digest& digest) {
  std::vector<ProjectedRange> ranges;
  for (uint32_t range = 0; range < digest.ranges.size(); ++range)
    ranges.push_back({range, JobTime{kMaxTime}, JobTime{-kMaxTime}, 0});
  ForEachCoveringRange(digest, [&](uint32_t index, uint32_t range) {
    const Span& span = digest.spans[index];
    if (span.has(Span::kUnfinished)) return;
    ranges[range] = {range, std::min(ranges[range].start_ns, JobTime{span.start_ns}),
                     std::max(ranges[range].end_ns, JobTime{span.end_ns()}),
                     ranges[range].busy_ns + span.busy_ns + span.exposed_ns};
  });
  std::erase_if(ranges, [](const ProjectedRange& range) { return range.end_ns < range.start_ns; });
  return ranges;
}

}  // namespace

RankTimeline LabelRank(const RecordedJob& job, const Layout& layout, const Rank& owner, Digest rows,
                       std::vector<Match> matches, std::span<const RankStep> steps) {
  RankTimeline rank{.digest = std::move(rows), .matches = std::move(matches)};
  const Digest& digest = rank.digest;
  const std::vector<Declaration> declarations = FindDeclarations(digest, !job.options.ignore_ranges);
  rank.labels.resize(digest.spans.size());
  for (uint32_t operation = 0; operation < digest.operations.size(); ++operation) {
    SpanLabel& label = rank.labels[digest.operations[operation].span];
    if (label.operation_count++ == 0) label.first_operation = operation;
  }
  for (size_t span = 0; span < digest.spans.size(); ++span) {
    if (!digest.spans[span].communicates()) continue;
    LabelCommunication(job, layout, owner, span, rank);
    if (declarations[span].communication == Phase::kCompute) continue;
    rank.labels[span].phase = declarations[span].communication;
    rank.labels[span].source = Source::kDeclared;
  }

  uint32_t done = 0;
  for (const RankStep& step : steps) {
    if (step.end_span > digest.spans.size()) break;
    if (step.step >= 0) rank.steps.push_back(step);
    if (step.first_span < step.end_span) {
      // Idle time before the step's start is an interlude's. The gaps between the span's own kernels are the step's.
      Span& span = rank.digest.spans[step.first_span];
      const int64_t active_ns = span.busy_ns + span.exposed_ns + span.copy_ns;
      const int64_t most_ns = std::max<int64_t>(span.end_ns() - step.start_ns - active_ns, 0);
      span.idle_stream_ns = std::min(span.idle_stream_ns, most_ns);
      span.idle_host_ns = std::min(span.idle_host_ns, most_ns - span.idle_stream_ns);
    }
    for (uint32_t span = step.first_span; span < step.end_span; ++span) rank.labels[span].step = step.step;
    FindPasses(layout, owner, declarations, done, step.first_span, rank);
    FindPasses(layout, owner, declarations, step.first_span, step.end_span, rank);
    done = step.end_span;
  }
  FindPasses(layout, owner, declarations, done, digest.spans.size(), rank);
  rank.ranges = ProjectRanges(digest);
  return rank;
}

}  // namespace ndtrace
