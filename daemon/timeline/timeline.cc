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
#include "daemon/timeline/summary.h"

namespace ndtrace {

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
  RecordedJob job = WithUsableSummaries(value_of(std::move(opened)));
  std::vector<RankClock> clocks = value_of(AlignClocks(job));
  const std::vector<std::string> inferred = InferCommunicationKernels(job, clocks);
  NDT_ASSIGN_OR_RETURN(WithWarnings<RecordedJob> classified, ClassifyKernelsAlike(std::move(job), inferred));
  job = WithUsableSummaries(value_of(std::move(classified)));

  auto table = std::make_unique<MatchTable>();
  std::vector<absl::StatusOr<RankScan>> scans(job.ranks.size());
  NDT_RETURN_IF_ERROR(ParallelFor(scans.size(), [&](size_t index) {
    scans[index] = ScanRank(job, job.ranks[index], clocks[index], *table);
    return absl::OkStatus();
  }));
  std::vector<StepBounds> bounds;
  std::vector<SharedStepCounts> shared_steps;
  std::vector<RankTraffic> traffic;
  uint64_t matched_on_hosts = 0;
  for (Rank& rank : job.ranks) {
    if (const absl::Status damage = scans[rank.index].status(); !damage.ok()) {
      rank.digest.blocks = 0;
      rank.digest.head.clear_spans();
      rank.digest.summary.reset();
      warnings.push_back(absl::StrCat("Rank ", rank.rank, " has only its totals: ", damage.message(), "."));
    }
    RankScan scan = std::move(scans[rank.index]).value_or(RankScan());
    bounds.push_back(std::move(scan.bounds));
    shared_steps.push_back(std::move(scan.shared_steps));
    traffic.push_back(std::move(scan.traffic));
    matched_on_hosts += scan.matched_on_host;
  }

  Matching matching = value_of(MatchTable::Finish(std::move(table), job, clocks));
  matching.matched_operations += matched_on_hosts;
  JobSteps steps = value_of(AlignSteps(job, std::move(bounds), shared_steps));
  if (!options.steps.empty()) {
    NDT_ASSIGN_OR_RETURN(steps, ChooseSteps(std::move(steps), options.steps));
  }
  NDT_ASSIGN_OR_RETURN(WithWarnings<Layout> found, FindLayout(job, traffic, !steps.steps.empty()));
  Layout layout = value_of(std::move(found));
  return Timeline{std::move(job),    std::move(matching), std::move(steps),
                  std::move(layout), std::move(clocks),   std::move(warnings)};
}

std::vector<RankStep> Timeline::StepsOfRank(size_t index) const {
  std::vector<RankStep> own;
  for (const StepBounds::Step& step : step_bounds[index].steps)
    own.push_back({JobStepOf(index, own.size()), step.start_ns, step.end_ns, step.first_span, step.end_span});
  return own;
}

StretchReader::StretchReader(const Timeline& timeline, size_t index, size_t least_spans)
    : timeline_(timeline),
      rank_(timeline.ranks[index]),
      least_spans_(least_spans),
      steps_(timeline.StepsOfRank(index)),
      window_(rank_.digest, timeline.clocks[index].to_job) {}

absl::Status StretchReader::SkipTo(int step) {
  const auto found = std::ranges::find(steps_, step, &RankStep::step);
  if (found == steps_.end()) return absl::OkStatus();
  next_step_ = found - steps_.begin();
  for (size_t taken = 1; taken > 0 && window_.passed() < found->first_span;) {
    NDT_RETURN_IF_ERROR(window_.Fill(1));
    taken = std::min(window_.rows().spans.size(), found->first_span - window_.passed());
    window_.Take(taken);
  }
  return absl::OkStatus();
}

absl::StatusOr<RankTimeline> StretchReader::Next() {
  begun_ = true;
  const size_t first = window_.passed();
  const bool past_steps = next_step_ == steps_.size();
  // Each stretch goes through all range names, of which a job that numbers its steps has many.
  const size_t fewest = std::max({least_spans_, 8 * window_.rows().range_names.size(), size_t{1}});
  NDT_RETURN_IF_ERROR(window_.Fill(
      std::max(fewest, past_steps ? timeline_.options.most_stretch_spans : steps_[next_step_].end_span - first)));
  const size_t held = window_.rows().spans.size();
  std::vector<RankStep> steps;
  for (; next_step_ < steps_.size() && steps_[next_step_].end_span - first <= held; ++next_step_) {
    steps.push_back(steps_[next_step_]);
    steps.back().first_span -= first, steps.back().end_span -= first;
  }
  Digest rows = window_.Take(window_.at_end() || steps.empty() ? held : steps.back().end_span);
  std::vector<Match> matches = timeline_.match_table->Find(timeline_, rank_, rows);
  if (rank_.digest.summary != nullptr)
    timeline_.host_matches->Complete(timeline_, timeline_.clocks, rank_, rows, matches);
  RankTimeline stretch = LabelRank(timeline_, timeline_, rank_, std::move(rows), std::move(matches), steps);
  stretch.first_span = first;
  return stretch;
}

absl::StatusOr<RankTimeline> Timeline::Load(size_t index) const {
  return StretchReader(*this, index, DigestWindow::kAll).Next();
}

absl::Status Timeline::ForEachStretch(size_t index, absl::FunctionRef<void(const RankTimeline&)> visit,
                                      std::optional<int> first_step) const {
  StretchReader reader(*this, index);
  if (first_step) NDT_RETURN_IF_ERROR(reader.SkipTo(*first_step));
  while (!reader.at_end()) {
    NDT_ASSIGN_OR_RETURN(const RankTimeline stretch, reader.Next());
    visit(stretch);
  }
  return absl::OkStatus();
}

absl::Status Timeline::ForEachSummarisedStretch(size_t index,
                                                absl::FunctionRef<void(const RankTimeline&)> visit) const {
  const Rank& rank = ranks[index];
  if (rank.digest.summary == nullptr) return ForEachStretch(index, visit);
  NDT_ASSIGN_OR_RETURN(SummaryRows summary, SummaryRows::Read(rank, clocks[index], DigestWindow::kWhole));
  std::vector<RankStep> own = StepsOfRank(index);
  for (RankStep& step : own)
    step.first_span = summary.RowOf(step.first_span), step.end_span = summary.RowOf(step.end_span);
  std::vector<Match> matches = match_table->Find(*this, rank, summary.rows);
  summary.AddHostMatches(*this, matches);
  visit(LabelRank(*this, *this, rank, std::move(summary.rows), std::move(matches), own));
  return absl::OkStatus();
}

std::optional<Bandwidth> Timeline::BandwidthOf(const RankTimeline& rank, size_t span) const {
  const std::span<const SpanOperation> operations = rank.OperationsOf(span);
  const std::span<const Match> matches = rank.MatchesOf(span);
  const double transfer_ns = rank.TransferNs(span);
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
  const double one_way = std::max(sent, received), seconds = transfer_ns / 1e9;
  // No GPU holds a petabyte or moves one in a second, so the sizes or the times are wrong.
  if (bytes.algorithm + one_way > 1e15 * std::min(seconds, 1.0)) return std::nullopt;
  return Bandwidth{(bytes.algorithm + one_way) / seconds, (bytes.bus + one_way) / seconds};
}

}  // namespace ndtrace
