#include "daemon/timeline/timeline.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/parallel.h"
#include "base/status.h"
#include "daemon/timeline/job/classification.h"
#include "daemon/timeline/job/open_job.h"
#include "daemon/timeline/matching/rank_clocks.h"
#include "daemon/timeline/matching/unnamed_communication.h"
#include "daemon/timeline/phases/labels.h"
#include "daemon/timeline/rank_scan.h"

namespace ndtrace {
namespace {

// `rows` begin with the rank's span `first_span`, and hold its own steps from `first_step` up to `end_step`.
RankTimeline MatchAndLabel(const Timeline& timeline, const Rank& rank, Digest rows, size_t first_span, int first_step,
                           int end_step) {
  std::vector<RankStep> steps;
  for (int own = first_step; own < end_step; ++own) {
    const StepBounds::Step& step = timeline.step_bounds[rank.index].steps[own];
    steps.push_back({timeline.JobStepOf(rank.index, own), step.start_ns, step.end_ns,
                     static_cast<uint32_t>(step.first_span - first_span),
                     static_cast<uint32_t>(step.end_span - first_span)});
  }
  std::vector<Match> matches = timeline.match_table->Find(timeline, rank, rows);
  return LabelRank(timeline, timeline, rank, std::move(rows), std::move(matches), steps);
}

}  // namespace

absl::StatusOr<Timeline> Timeline::Open(const std::filesystem::path& folder, const TimelineOptions& options) {
  NDT_ASSIGN_OR_RETURN(Capture capture, OpenCapture(folder));
  return Build(std::move(capture), options);
}

absl::StatusOr<Timeline> Timeline::Build(Capture capture, const TimelineOptions& options) {
  std::vector<std::string> warnings;
  const auto value_of = [&](auto result) {
    std::ranges::move(result.warnings, std::back_inserter(warnings));
    return std::move(result.value);
  };
  NDT_ASSIGN_OR_RETURN(WithWarnings<RecordedJob> opened, OpenJob(std::move(capture), options));
  RecordedJob job = value_of(std::move(opened));
  std::vector<RankClock> clocks = value_of(AlignClocks(job));
  const std::vector<std::string> inferred = InferCommunicationKernels(job, clocks);
  NDT_ASSIGN_OR_RETURN(WithWarnings<RecordedJob> classified, ClassifyKernelsAlike(std::move(job), inferred));
  job = value_of(std::move(classified));

  auto table = std::make_unique<MatchTable>();
  std::vector<absl::StatusOr<RankScan>> scans(job.ranks.size());
  NDT_RETURN_IF_ERROR(ParallelFor(scans.size(), [&](size_t index) {
    scans[index] = ScanRank(job, job.ranks[index], clocks[index], *table);
    return absl::OkStatus();
  }));
  std::vector<StepBounds> bounds;
  std::vector<SharedStepCounts> shared_steps;
  std::vector<RankTraffic> traffic;
  for (Rank& rank : job.ranks) {
    if (const absl::Status damage = scans[rank.index].status(); !damage.ok()) {
      rank.digest.blocks = 0;
      rank.digest.head.clear_spans();
      warnings.push_back(absl::StrCat("Rank ", rank.rank, " has only its totals: ", damage.message(), "."));
    }
    RankScan scan = std::move(scans[rank.index]).value_or(RankScan());
    bounds.push_back(std::move(scan.bounds));
    shared_steps.push_back(std::move(scan.shared_steps));
    traffic.push_back(std::move(scan.traffic));
  }

  Matching matching = value_of(MatchTable::Finish(std::move(table), job, clocks));
  JobSteps steps = value_of(AlignSteps(job, std::move(bounds), shared_steps));
  if (!options.steps.empty()) {
    NDT_ASSIGN_OR_RETURN(steps, ChooseSteps(std::move(steps), options.steps));
  }
  NDT_ASSIGN_OR_RETURN(WithWarnings<Layout> found, FindLayout(job, traffic, !steps.steps.empty()));
  Layout layout = value_of(std::move(found));
  return Timeline{std::move(job),    std::move(matching), std::move(steps),
                  std::move(layout), std::move(clocks),   std::move(warnings)};
}

absl::StatusOr<RankTimeline> Timeline::Load(size_t index) const {
  DigestWindow window(ranks[index].digest, clocks[index].to_job);
  NDT_RETURN_IF_ERROR(window.Fill(DigestWindow::kAll));
  return MatchAndLabel(*this, ranks[index], window.Take(window.rows().spans.size()), 0, 0,
                       step_bounds[index].steps.size());
}

absl::Status Timeline::ForEachStretch(size_t index, absl::FunctionRef<void(const RankTimeline&)> visit) const {
  const std::vector<StepBounds::Step>& own = step_bounds[index].steps;
  DigestWindow window(ranks[index].digest, clocks[index].to_job);
  size_t step = 0;
  do {
    const size_t first = window.passed(), first_step = step;
    // Each stretch goes through all range names, of which a job that numbers its steps has many.
    const size_t fewest = 8 * window.rows().range_names.size();
    NDT_RETURN_IF_ERROR(
        window.Fill(step == own.size() ? DigestWindow::kAll : std::max(fewest, own[step].end_span - first)));
    const size_t held = window.rows().spans.size();
    while (step < own.size() && own[step].end_span - first <= held) ++step;
    Digest rows = window.Take(window.at_end() ? held : own[step - 1].end_span - first);
    visit(MatchAndLabel(*this, ranks[index], std::move(rows), first, first_step, step));
  } while (!window.at_end());
  return absl::OkStatus();
}

std::optional<Bandwidth> Timeline::BandwidthOf(const RankTimeline& rank, size_t span) const {
  const std::span<const SpanOperation> operations = rank.OperationsOf(span);
  const std::span<const Match> matches = rank.MatchesOf(span);
  const int64_t transfer_ns = rank.digest.spans[span].duration_ns - rank.labels[span].wait_ns;
  if (!rank.labels[span].matched || transfer_ns <= 0) return std::nullopt;
  Bandwidth bytes;
  double sent = 0, received = 0;
  for (size_t i = 0; i < operations.size(); ++i) {
    if (matches[i].state == Match::kPartial) return std::nullopt;
    if (matches[i].state == Match::kUnmatched) continue;
    const int function = operations[i].function;
    const double size = groups[matches[i].group].size();
    auto own = static_cast<double>(operations[i].bytes);
    if (IsPointToPoint(function)) {
      (function == pb::FUNCTION_SEND ? sent : received) += own;
      continue;
    }
    if (function == pb::FUNCTION_ALL_GATHER || function == pb::FUNCTION_REDUCE_SCATTER) own *= size;
    const bool rooted = function == pb::FUNCTION_BROADCAST || function == pb::FUNCTION_REDUCE;
    bytes.algorithm += own;
    bytes.bus += own * (rooted ? 1 : (function == pb::FUNCTION_ALL_REDUCE ? 2 : 1) * (size - 1) / size);
  }
  // Links carry both directions at once.
  const double one_way = std::max(sent, received), seconds = static_cast<double>(transfer_ns) / 1e9;
  return Bandwidth{(bytes.algorithm + one_way) / seconds, (bytes.bus + one_way) / seconds};
}

}  // namespace ndtrace
