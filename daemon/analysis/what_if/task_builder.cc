#include "daemon/analysis/what_if/task_builder.h"

#include <algorithm>
#include <bit>

namespace ndtrace {
namespace {

// A span whose GPU waited less than this for launches does not show a late host.
constexpr int64_t kLeastStarvationNs = 50 * kMicrosecond;

TaskRecord RecordOf(const Span& span) {
  return {.launch_ns = span.launch_ns,
          .start_ns = span.start_ns,
          .end_ns = span.end_ns(),
          .kernels = span.kernels,
          .stream = span.stream,
          .copies_to_host = span.to_host_bytes > 0};
}

}  // namespace

void TaskBuilder::Add(const RankTimeline& rank) {
  for (const RankStep& step : rank.steps) {
    const int done = result_.kernels.size();
    if (done < count_ && step.step == first_ + done) AddStep(rank, step);
  }
}

RankTasks TaskBuilder::Finish(bool with_periods) && {
  if (std::ssize(result_.kernels) < count_) return {};
  has_true_times() ? InferDependencies(records_, result_) : ChainAsRecorded(records_, result_);
  for (size_t task = 0; with_periods && task < result_.tasks.size(); ++task)
    result_.periods_ns.emplace_back(records_[task].start_ns, records_[task].end_ns);
  result_.tasks.shrink_to_fit();
  result_.events.shrink_to_fit();
  result_.operations.shrink_to_fit();
  return std::move(result_);
}

void TaskBuilder::AddStep(const RankTimeline& rank, const RankStep& step) {
  if (result_.kernels.empty() && source_.continuous_time) result_.start = JobTime{step.start_ns};
  result_.kernels.emplace_back();
  busy_until_ns_ = std::max<int64_t>(busy_until_ns_, step.start_ns);
  if (!source_.continuous_time) {
    // All ranks begin a separate step together, as if after a barrier. The ids of real operations are odd.
    AddTask({.operations = 1, .phase = Phase::kBarrier, .needs_peers = true}, {});
    result_.operations.push_back(2 * result_.kernels.size());
  }
  const std::vector<Span>& spans = rank.digest.spans;
  auto pass = std::ranges::lower_bound(rank.passes, step.first_span, {}, &Pass::first_span);
  for (uint32_t index = step.first_span; index < step.end_span; ++index) {
    while (pass != rank.passes.end() && pass->end_span <= index) ++pass;
    const bool in_pass = pass != rank.passes.end() && pass->first_span <= index;
    if (spans[index].communicates()) {
      AddCommunication(rank, index);
    } else {
      AddCompute(spans[index], in_pass ? pass->phase : Phase::kCompute,
                 index + 1 < spans.size() ? spans[index + 1].launch_ns : 0);
    }
    busy_until_ns_ = std::max(busy_until_ns_, spans[index].end_ns());
    result_.kernels.back() += spans[index].kernels;
  }
}

void TaskBuilder::AddTask(Task task, TaskRecord record) {
  task.step = result_.kernels.size() - 1;
  task.first_operation = result_.operations.size();
  // The threads of a process count as one host, so a launch out of order is as good as unknown.
  task.launched = has_true_times() && record.launch_ns != 0 && record.launch_ns >= last_launch_ns_ &&
                  record.launch_ns <= record.start_ns;
  if (task.launched) last_launch_ns_ = record.launch_ns;
  if (!task.launched) task.times.work_ns += std::exchange(record.starved_ns, 0);
  record.end_ns = std::max(record.end_ns, record.start_ns + 1);
  result_.tasks.push_back(task);
  records_.push_back(record);
}

void TaskBuilder::AddCommunication(const RankTimeline& rank, uint32_t index) {
  const Span& span = rank.digest.spans[index];
  const SpanLabel& label = rank.labels[index];
  TaskRecord record = RecordOf(span);
  record.fused = !records_.empty() && IsPipelinePhase(label.phase) && IsPipelinePhase(result_.tasks.back().phase) &&
                 records_.back().start_ns == record.start_ns && records_.back().end_ns == record.end_ns;
  const int64_t wait_ns = source_.waits ? label.wait_ns : 0;
  AddTask({.times = {.work_ns = static_cast<float>(span.duration_ns - wait_ns)}, .phase = label.phase}, record);
  Task& added = result_.tasks.back();
  uint64_t bytes = 0;
  for (const SpanOperation& operation : rank.OperationsOf(index)) bytes += operation.bytes;
  added.log2_bytes = std::bit_width(bytes);
  for (const Match& match : rank.MatchesOf(index)) {
    added.group = match.group;
    if (match.state == Match::kUnmatched || added.operations == UINT16_MAX) continue;
    result_.operations.push_back(match.id);
    ++added.operations;
    added.needs_peers |= match.needs_last || !source_.waits;
  }
  if (added.operations == 0 && source_.waits) result_.unmatched_ns += span.exposed_ns;
  if (span.exposed_tail_ns > 0 && has_true_times()) {
    stalls_.insert(std::ranges::upper_bound(stalls_, span.end_ns(), {}, &Interval::end_ns),
                   {span.end_ns() - span.exposed_tail_ns, span.end_ns()});
  }
}

// A rank's compute counts as one stream, since a span may hold kernels of several. A span that stopped until a transfer
// had ended is cut there, so that its rest can depend on the transfer.
void TaskBuilder::AddCompute(const Span& span, Phase phase, int64_t next_launch_ns) {
  TaskRecord record = RecordOf(span);
  const auto add = [&](const TaskRecord& piece) {
    const auto work_ns = static_cast<float>(piece.end_ns - piece.start_ns - piece.starved_ns);
    AddTask({.times = {.work_ns = work_ns}, .phase = phase}, piece);
  };
  record.beside_compute = span.end_ns() <= computing_until_ns_;
  if (!has_true_times() || record.beside_compute) return add(record);
  record.start_ns = std::max(span.start_ns, std::exchange(computing_until_ns_, span.end_ns()));

  const int64_t idle_before_ns = std::max<int64_t>(span.start_ns - busy_until_ns_, 0);
  const int64_t idle_ns = std::max<int64_t>(span.idle_host_ns + span.idle_stream_ns - idle_before_ns, 0);
  int64_t starved_ns = std::max<int64_t>(span.idle_host_ns - idle_before_ns, 0);
  // In the rest of the span only transfers ran, while it waited either for them or for its host.
  int64_t waiting_ns = std::max<int64_t>(record.end_ns - record.start_ns - span.busy_ns - span.copy_ns - idle_ns, 0);
  const bool host_was_late = starved_ns > kLeastStarvationNs;

  auto stall = std::ranges::upper_bound(stalls_, record.start_ns, {}, &Interval::end_ns);
  auto last = stall;
  for (; last != stalls_.end() && last->end_ns < span.end_ns(); ++last) {
    if (host_was_late && (next_launch_ns == 0 || next_launch_ns > last->end_ns)) break;
    waiting_ns -= std::min(waiting_ns, last->end_ns - std::max(last->start_ns, record.start_ns));
  }
  for (; stall != last; ++stall) {
    if (stall->start_ns > record.start_ns) {
      TaskRecord piece = record;
      const int64_t waited_ns = std::min(waiting_ns, stall->start_ns - record.start_ns);
      waiting_ns -= waited_ns;
      piece.end_ns = stall->start_ns - waited_ns;
      piece.starved_ns = std::min(starved_ns, piece.end_ns - piece.start_ns);
      add(piece);
      record.launch_ns = starved_ns = record.kernels = 0;
    }
    record.start_ns = stall->end_ns;
  }
  record.starved_ns = std::min(starved_ns + (host_was_late ? waiting_ns : 0), record.end_ns - record.start_ns);
  add(record);
}

}  // namespace ndtrace
