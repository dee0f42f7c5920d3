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

namespace ndtrace {
namespace {

// Rows that cannot be read count as none.
Digest RowsOnJobTime(const Rank& rank, absl::Status& damage) {
  absl::StatusOr<Digest> digest = rank.digest.read_rows();
  damage = digest.status();
  if (!digest.ok()) return {};
  const ClockMap& to_job = rank.clock.to_job;
  for (Span& span : digest->spans) {
    const int64_t offset_ns = to_job.OffsetAt(span.start_ns);
    span.start_ns += offset_ns;
    if (span.launch_ns != 0) span.launch_ns = to_job(span.launch_ns);
  }
  for (Range& range : digest->ranges) {
    const int64_t end_ns = to_job(range.begin_ns + range.duration_ns);
    range.begin_ns = to_job(range.begin_ns);
    range.duration_ns = end_ns - range.begin_ns;
  }
  return *std::move(digest);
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
  NDT_RETURN_IF_ERROR(SetRankClocks(timeline));

  const size_t count = timeline.ranks.size();
  const auto table = std::make_shared<MatchTable>();
  const auto bounds = std::make_shared<std::vector<StepBounds>>(count);
  std::vector<StepVotes> votes(count);
  std::vector<RankTraffic> traffic(count);
  std::vector<absl::Status> damage(count);
  NDT_RETURN_IF_ERROR(ParallelFor(count, [&](size_t index) {
    const Rank& rank = timeline.ranks[index];
    const Digest digest = RowsOnJobTime(rank, damage[index]);
    const std::vector<Declaration> declarations = FindDeclarations(digest, !options.ignore_ranges);
    (*bounds)[index] = FindSteps(digest, declarations, timeline.capture.parts[rank.part].manifest.sampled_steps());
    traffic[index] = MeasureTraffic(timeline, rank, digest, declarations, (*bounds)[index]);
    votes[index] = table->Add(timeline, index, digest, (*bounds)[index]);
    return absl::OkStatus();
  }));
  for (size_t index = 0; index < count; ++index) {
    if (damage[index].ok()) continue;
    timeline.warnings.push_back(
        absl::StrCat("Rank ", timeline.ranks[index].rank, " has only its totals: ", damage[index].message(), "."));
  }
  table->Finish(timeline);
  AlignSteps(votes, *bounds, timeline);
  NDT_RETURN_IF_ERROR(SetLayout(traffic, timeline));
  timeline.match_table = table;
  timeline.step_bounds = bounds;
  return timeline;
}

absl::StatusOr<RankTimeline> Timeline::Load(size_t index) const {
  absl::Status damage;
  RankTimeline rank{.digest = RowsOnJobTime(ranks[index], damage)};
  // Build() has warned of damage, unless the file has changed since.
  if (!damage.ok() && !(*step_bounds)[index].steps.empty()) return damage;
  rank.matches.reserve(rank.digest.operations.size());
  for (const SpanOperation& operation : rank.digest.operations) {
    rank.matches.push_back(match_table->Find(*this, index, operation, rank.digest.spans[operation.span]));
  }
  LabelRank(*this, index, (*step_bounds)[index], rank);
  return rank;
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
