#include "daemon/timeline/timeline.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/parallel.h"
#include "base/status.h"
#include "daemon/timeline/labels.h"
#include "daemon/timeline/layout.h"
#include "daemon/timeline/match_table.h"
#include "daemon/timeline/rank_clocks.h"
#include "daemon/timeline/ranks.h"
#include "daemon/timeline/step_alignment.h"
#include "daemon/timeline/survey.h"

namespace ndtrace {
namespace {

RankTimeline MatchAndLabel(const Timeline& timeline, size_t index, const StepBounds& bounds, Digest rows) {
  RankTimeline rank{.digest = std::move(rows)};
  rank.matches = timeline.match_table->Find(timeline, index, rank.digest);
  LabelRank(timeline, index, bounds, rank);
  return rank;
}

}  // namespace

uint64_t Account::lost() const {
  uint64_t sum = 0;
  for (const auto& [cause, count] : losses) sum += count;
  return sum;
}

const std::string& Rank::name(uint32_t id) const {
  static const std::string& none = *new std::string();
  return id < head().meta().names_size() ? head().meta().names(id) : none;
}

std::string_view Rank::setting(std::string_view variable) const {
  for (const pb::Setting& each : process().settings()) {
    if (each.name() == variable) return each.value();
  }
  return "";
}

absl::StatusOr<Timeline> Timeline::Open(const std::filesystem::path& folder, const TimelineOptions& options) {
  NDT_ASSIGN_OR_RETURN(Capture capture, OpenCapture(folder));
  return Build(std::move(capture), options);
}

absl::StatusOr<Timeline> Timeline::Build(Capture capture, const TimelineOptions& options) {
  Timeline timeline{.options = options, .capture = std::move(capture)};
  NDT_RETURN_IF_ERROR(CollectRanks(timeline));
  timeline.capabilities = CapabilitiesOf(timeline.capture.parts.front().manifest);
  NDT_RETURN_IF_ERROR(SetRankClocks(timeline));

  const size_t count = timeline.ranks.size();
  const auto table = std::make_shared<MatchTable>();
  const auto bounds = std::make_shared<std::vector<StepBounds>>(count);
  std::vector<StepVotes> votes(count);
  std::vector<RankTraffic> traffic(count);
  std::vector<absl::Status> damage(count);
  NDT_RETURN_IF_ERROR(ParallelFor(count, [&](size_t index) {
    absl::StatusOr<RankSurvey> survey = SurveyRank(timeline, index, *table);
    damage[index] = survey.status();
    if (!survey.ok()) return absl::OkStatus();
    (*bounds)[index] = std::move(survey->bounds);
    votes[index] = std::move(survey->votes);
    traffic[index] = std::move(survey->traffic);
    return absl::OkStatus();
  }));
  for (size_t index = 0; index < count; ++index) {
    if (damage[index].ok()) continue;
    Rank& rank = timeline.ranks[index];
    rank.digest.blocks = 0;
    rank.digest.head.clear_spans();
    timeline.warnings.push_back(
        absl::StrCat("Rank ", rank.rank, " has only its totals: ", damage[index].message(), "."));
  }
  table->Finish(timeline);
  AlignSteps(votes, *bounds, timeline);
  NDT_RETURN_IF_ERROR(SetLayout(traffic, timeline));
  for (Rank& rank : timeline.ranks) rank.stage = timeline.mesh.Coordinate(rank.rank, kPp);
  timeline.match_table = table;
  timeline.step_bounds = bounds;
  return timeline;
}

absl::StatusOr<RankTimeline> Timeline::Load(size_t index) const {
  DigestWindow window(ranks[index].digest, ranks[index].clock.to_job);
  NDT_RETURN_IF_ERROR(window.Fill(DigestWindow::kAll));
  return MatchAndLabel(*this, index, (*step_bounds)[index], window.Take(window.rows().spans.size()));
}

absl::Status Timeline::ForEachStretch(size_t index, absl::FunctionRef<void(const RankTimeline&)> visit) const {
  const StepBounds& all = (*step_bounds)[index];
  DigestWindow window(ranks[index].digest, ranks[index].clock.to_job);
  auto step = all.steps.begin();
  do {
    const size_t first = window.passed();
    // Each stretch goes through all range names, of which a job that numbers its steps has many.
    const size_t fewest = 8 * window.rows().range_names.size();
    NDT_RETURN_IF_ERROR(
        window.Fill(step == all.steps.end() ? DigestWindow::kAll : std::max(fewest, step->end_span - first)));
    const size_t held = window.rows().spans.size();
    StepBounds own{all.source};
    for (; step != all.steps.end() && step->end_span - first <= held; ++step) {
      own.steps.push_back(*step);
      own.steps.back().first_span -= first;
      own.steps.back().end_span -= first;
    }
    visit(MatchAndLabel(*this, index, own, window.Take(window.at_end() ? held : own.steps.back().end_span)));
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
