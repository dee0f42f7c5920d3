#include "daemon/timeline/summary_writer.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "absl/container/flat_hash_set.h"
#include "base/status.h"
#include "daemon/timeline/job/open_job.h"
#include "daemon/timeline/matching/rank_clocks.h"
#include "daemon/timeline/mesh/group_uses.h"
#include "daemon/timeline/rank_scan.h"
#include "daemon/timeline/summary.h"

namespace ndtrace {
namespace {

// These are shares of a step. A gap or a wait this long begins a row, so that detectors can tell it from many short
// ones.
constexpr double kNotableDelayShare = 0.005;
// The mesh is told by how a step's reductions are spread over its compute, which longer rows would hide.
constexpr double kLongestRowShare = 0.05;

void MergeInto(Span& row, const Span& span) {
  if (span.communicates()) {
    row.exposed_wait_ns = std::llround(row.ExposedWaitNs(row.wait_ns) + span.ExposedWaitNs(span.wait_ns));
    // The operations are laid end to end, up to the end of the last.
    row.duration_ns += span.duration_ns;
    row.start_ns = std::max<int64_t>(span.end_ns() - row.duration_ns, 0);
    row.launch_ns = span.launch_ns;
  } else {
    row.duration_ns = std::max(row.end_ns(), span.end_ns()) - row.start_ns;
  }
  for (const auto sum : {&Span::busy_ns, &Span::hidden_ns, &Span::exposed_ns, &Span::idle_host_ns,
                         &Span::idle_stream_ns, &Span::launch_delay_ns, &Span::copy_ns, &Span::wait_ns}) {
    row.*sum += span.*sum;
  }
  for (const auto sum : {&Span::to_host_bytes, &Span::to_device_bytes, &Span::blocks}) row.*sum += span.*sum;
  row.exposed_tail_ns = 0;
  row.kernels += span.kernels;
  ++row.merged;
}

// Merges one rank's spans into rows.
class RowBuilder {
 public:
  RowBuilder(const Digest& digest, const StepBounds& bounds) {
    rows_.ranges = digest.ranges;
    rows_.range_names = digest.range_names;
    for (const Range& range : digest.ranges)
      range_edges_ns_.insert(range_edges_ns_.end(), {range.begin_ns, range.begin_ns + range.duration_ns});
    std::ranges::sort(range_edges_ns_);
    std::vector<int64_t> steps_ns;
    for (const StepBounds::Step& step : bounds.steps) {
      steps_ns.push_back(step.end_ns - step.start_ns);
      step_edges_.insert({step.first_span, step.end_span});
      if (step.before) step_edges_.insert({step.before->first_span, step.before->end_span});
    }
    step_ns_ = Median(std::move(steps_ns));
  }

  void Add(uint32_t index, const Span& span, std::span<const SpanOperation> operations) {
    // Whether a reduction of gradients could have overlapped is judged by the compute that was launched next.
    const bool follows_reduction = !span.communicates() && span.kernels > 0 && std::exchange(after_reduction_, false);
    after_reduction_ |=
        span.has(Span::kAutograd) && std::ranges::any_of(operations, [](const SpanOperation& each) {
          return each.large() && NeedsEveryRank(each.function) && !each.has(SpanOperation::kMatchedOnHost);
        });
    const bool mergeable =
        !follows_reduction && !span.has(Span::kUnfinished) &&
        span.to_host_bytes + span.to_device_bytes < kLargeCopyBytes &&
        (span.communicates() ? operations.size() == 1 && operations[0].has(SpanOperation::kMatchedOnHost) &&
                                   operations[0].large() && NeedsEveryRank(operations[0].function)
                             : span.kernels > 0);
    ++run_spans_;
    if (!mergeable || !Continues(index, span)) {
      run_ = rows_.spans.size();
      run_is_open_ = mergeable && !span.communicates();
      run_spans_ = 0;
    } else if (Span* row = RowFor(span, operations); row != nullptr) {
      return MergeInto(*row, span);
    }
    for (const SpanOperation& operation : operations)
      rows_.operations.emplace_back(operation).span = rows_.spans.size();
    rows_.spans.push_back(span);
  }

  Digest Finish() && { return std::move(rows_); }

 private:
  // Whether the span belongs to the run that the last compute row began.
  bool Continues(uint32_t index, const Span& span) const {
    if (!run_is_open_ || step_edges_.contains(index) || run_spans_ >= kMostMergedSpans) return false;
    const Span& first = rows_.spans[run_];
    return span.thread == first.thread && ((span.flags ^ first.flags) & (Span::kAutograd | Span::kInGraph)) == 0 &&
           (span.communicates() || span.kind == first.kind) && first.busy_ns < kLongestRowShare * step_ns_ &&
           std::max(span.idle_host_ns, span.wait_ns) < kNotableDelayShare * step_ns_ &&
           std::ranges::upper_bound(range_edges_ns_, span.launch_ns) ==
               std::ranges::upper_bound(range_edges_ns_, first.launch_ns);
  }

  // The run's row that the span is merged into. Null for an operation that has none like it yet.
  Span* RowFor(const Span& span, std::span<const SpanOperation> operations) {
    if (!span.communicates()) return &rows_.spans[run_];
    // The mesh is told by how many reductions are mostly hidden, too.
    const auto alike = [&](const Span& row) { return row.mostly_hidden() == span.mostly_hidden(); };
    const auto kind = [](const SpanOperation& each) {
      return std::tuple(each.communicator, each.function, each.bytes);
    };
    for (auto other = rows_.operations.rbegin(); other != rows_.operations.rend() && other->span > run_; ++other) {
      if (kind(*other) == kind(operations[0]) && alike(rows_.spans[other->span])) return &rows_.spans[other->span];
    }
    return nullptr;
  }

  Digest rows_;
  std::vector<int64_t> range_edges_ns_;
  absl::flat_hash_set<uint32_t> step_edges_;
  double step_ns_ = 0;
  size_t run_ = 0;  // Its compute row.
  uint32_t run_spans_ = 0;
  bool run_is_open_ = false;
  bool after_reduction_ = false;
};

// By group: whether it is a tensor-parallel one with all its ranks on this host.
std::vector<bool> FindLocalTensorGroups(const RecordedJob& host, std::span<const RankTraffic> traffic) {
  std::vector<int> present(host.groups.size());
  for (const Rank& rank : host.ranks) {
    for (const auto& [communicator, group] : rank.group_of) ++present[group];
  }
  const std::vector<GroupUse> uses = FindGroupUses(host, traffic);
  std::vector<bool> local(uses.size());
  for (size_t group = 0; group < uses.size(); ++group) {
    local[group] = uses[group].kind == GroupUse::kTensor && !uses[group].pipeline && host.groups[group].size_known &&
                   present[group] == host.groups[group].size();
  }
  return local;
}

absl::StatusOr<Digest> SummariseRows(const RecordedJob& host, const Rank& rank, const RankClock& clock,
                                     const StepBounds& bounds, const MatchTable& table,
                                     const std::vector<bool>& local) {
  DigestWindow window(rank.digest, clock.to_job);
  NDT_RETURN_IF_ERROR(window.Fill(DigestWindow::kAll));
  const std::vector<Match> matches = table.Find(host, rank, window.Take(window.rows().spans.size()));
  NDT_ASSIGN_OR_RETURN(Digest digest, rank.digest.ReadRows());
  for (size_t i = 0; i < std::min(matches.size(), digest.operations.size()); ++i) {
    SpanOperation& operation = digest.operations[i];
    if (matches[i].group < 0 || !local[matches[i].group]) continue;
    // The coordinator must not find a part of an operation whose other ranks have merged it.
    operation.lane = SpanOperation::kUnnumbered;
    operation.sequence = 0;
    if (matches[i].state != Match::kWhole) continue;
    operation.flags |= SpanOperation::kMatchedOnHost;
    Span& span = digest.spans[operation.span];
    span.wait_ns = std::clamp<int64_t>(matches[i].all_started_ns - clock(ProcessTime{span.start_ns}),
                                       std::min(span.wait_ns, span.duration_ns), span.duration_ns);
  }
  RowBuilder builder(digest, bounds);
  ForEachSpan(digest, 0, digest.spans.size(), [&](uint32_t span, std::span<const SpanOperation> operations) {
    builder.Add(span, digest.spans[span], operations);
  });
  return std::move(builder).Finish();
}

}  // namespace

absl::Status WriteSummaries(const std::filesystem::path& part, const TimelineOptions& options) {
  NDT_ASSIGN_OR_RETURN(Capture capture, OpenCapture(part));
  NDT_ASSIGN_OR_RETURN(WithWarnings<RecordedJob> opened, OpenJob(std::move(capture), options));
  RecordedJob& host = opened.value;
  const auto is_current = [](const Rank& rank) {
    return rank.digest.summary != nullptr && rank.digest.summary->head.method() == kSummaryMethod;
  };
  if (host.world_size <= options.most_ranks_in_full || std::ranges::all_of(host.ranks, is_current))
    return absl::OkStatus();

  for (Rank& rank : host.ranks) rank.digest.summary.reset();
  const std::vector<RankClock> clocks = AlignClocks(host).value;
  auto table = std::make_unique<MatchTable>();
  std::vector<StepBounds> bounds;
  std::vector<RankTraffic> traffic;
  for (const Rank& rank : host.ranks) {
    NDT_ASSIGN_OR_RETURN(RankScan scan, ScanRank(host, rank, clocks[rank.index], *table));
    bounds.push_back(std::move(scan.bounds));
    traffic.push_back(std::move(scan.traffic));
  }
  const std::vector<bool> local = FindLocalTensorGroups(host, traffic);
  const Matching matching = MatchTable::Finish(std::move(table), host, clocks).value;

  std::map<std::filesystem::path, std::map<uint32_t, DigestSummary>> by_file;
  uint64_t spans = 0, rows = 0;
  for (const Rank& rank : host.ranks) {
    const RankClock& clock = clocks[rank.index];
    DigestSummary& summary = by_file[rank.files.digest][rank.head().device()];
    NDT_ASSIGN_OR_RETURN(summary.rows,
                         SummariseRows(host, rank, clock, bounds[rank.index], *matching.match_table, local));
    summary.head = SummaryHeadOf(bounds[rank.index], clock);
    summary.head.set_rows(summary.rows.spans.size());
    spans += rank.head().spans(), rows += summary.rows.spans.size();
  }
  if (2 * rows > spans) return absl::OkStatus();
  for (const auto& [path, summaries] : by_file) NDT_RETURN_IF_ERROR(ReplaceSummaries(path, summaries));
  return absl::OkStatus();
}

}  // namespace ndtrace
