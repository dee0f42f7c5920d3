#include "daemon/timeline/summary.h"

#include <algorithm>
#include <array>

#include "base/status.h"

namespace ndtrace {
namespace {

constexpr std::array<std::string_view, 4> kStepSources = {"none", "ranges", "optimizer", "period"};

// A checksum shows only that the file is as it was written.
bool SummaryIsSound(const Rank& rank) {
  if (rank.digest.summary == nullptr) return false;
  const pb::SummaryHead& head = rank.digest.summary->head;
  const auto is_period = [](int64_t from_ns, int64_t to_ns) {
    return from_ns >= 0 && from_ns <= to_ns && to_ns <= kMaxTime && to_ns - from_ns <= kMaxDuration;
  };
  uint32_t done = 0;
  for (const pb::SummaryHead::Step& step : head.steps()) {
    const pb::SummaryHead::Interlude& before = step.before();
    const bool sound_interlude = &step != &head.steps(0) && before.first_span() <= step.first_span() &&
                                 step.first_span() <= before.end_span() && before.end_span() <= step.end_span() &&
                                 is_period(before.start_ns(), before.end_ns()) &&
                                 std::max<uint64_t>(before.evaluation_ns(), before.checkpoint_ns()) <= kMaxTime;
    if (step.first_span() < std::exchange(done, step.end_span()) || step.end_span() < step.first_span() ||
        step.kind() > static_cast<uint32_t>(StepKind::kOther) || !is_period(step.start_ns(), step.end_ns()) ||
        (step.has_before() && !sound_interlude)) {
      return false;
    }
  }
  return head.method() == kSummaryMethod && done <= rank.head().spans() &&
         std::ranges::count(kStepSources, head.step_source()) > 0;
}

}  // namespace

RecordedJob WithUsableSummaries(RecordedJob job) {
  const bool wanted = std::ssize(job.ranks) > job.options.most_ranks_in_full && !job.options.ignore_ranges;
  std::vector<bool> usable(job.capture.parts.size(), wanted);
  for (const Rank& rank : job.ranks) usable[rank.part] = usable[rank.part] && SummaryIsSound(rank);
  for (Rank& rank : job.ranks) {
    if (!usable[rank.part]) rank.digest.summary.reset();
  }
  return job;
}

pb::SummaryHead SummaryHeadOf(const StepBounds& bounds, const RankClock& clock) {
  const ClockMap to_process = clock.to_job.Inverse();
  const auto store = [&](const auto& from, auto& to) {
    to.set_first_span(from.first_span), to.set_end_span(from.end_span);
    to.set_start_ns(to_process(from.start_ns)), to.set_end_ns(to_process(from.end_ns));
  };
  pb::SummaryHead head;
  head.set_method(kSummaryMethod);
  head.set_step_source(std::string(bounds.source));
  head.set_known_to_be_whole(bounds.known_to_be_whole);
  for (const StepBounds::Step& step : bounds.steps) {
    pb::SummaryHead::Step& stored = *head.add_steps();
    store(step, stored);
    stored.set_kind(static_cast<uint32_t>(step.kind));
    if (!step.before) continue;
    pb::SummaryHead::Interlude& before = *stored.mutable_before();
    store(*step.before, before);
    if (step.before->evaluation_ns) before.set_evaluation_ns(to_process(*step.before->evaluation_ns));
    if (step.before->checkpoint_ns) before.set_checkpoint_ns(to_process(*step.before->checkpoint_ns));
    before.set_has_other_work(step.before->has_other_work);
  }
  return head;
}

StepBounds StepsOfSummary(const pb::SummaryHead& head, const RankClock& clock) {
  const auto on_job = [&](int64_t ns) { return clock(ProcessTime{ns}); };
  StepBounds bounds{*std::ranges::find(kStepSources, head.step_source()), {}, head.known_to_be_whole()};
  bounds.steps.reserve(head.steps_size());
  for (const pb::SummaryHead::Step& step : head.steps()) {
    bounds.steps.push_back({step.first_span(), step.end_span(), on_job(step.start_ns()), on_job(step.end_ns()),
                            static_cast<StepKind>(step.kind())});
    if (!step.has_before()) continue;
    const pb::SummaryHead::Interlude& stored = step.before();
    RankInterlude before{stored.first_span(), stored.end_span(), on_job(stored.start_ns()), on_job(stored.end_ns())};
    if (stored.has_evaluation_ns()) before.evaluation_ns = on_job(stored.evaluation_ns());
    if (stored.has_checkpoint_ns()) before.checkpoint_ns = on_job(stored.checkpoint_ns());
    before.has_other_work = stored.has_other_work();
    bounds.steps.back().before = before;
  }
  return bounds;
}

absl::StatusOr<SummaryRows> SummaryRows::Read(const Rank& rank, const RankClock& clock, DigestWindow::Detail detail) {
  DigestWindow window(rank.digest.summary->rows, clock.to_job, detail);
  NDT_RETURN_IF_ERROR(window.Fill(DigestWindow::kAll));
  SummaryRows summary{window.Take(window.rows().spans.size())};
  uint64_t spans = 0;
  summary.first_spans.reserve(summary.rows.spans.size());
  for (const Span& row : summary.rows.spans) summary.first_spans.push_back(std::exchange(spans, spans + row.count()));
  if (spans != rank.head().spans()) return absl::DataLossError(rank.digest.source + " has a damaged summary");
  return summary;
}

uint32_t SummaryRows::RowOf(uint32_t span) const {
  return std::ranges::lower_bound(first_spans, span) - first_spans.begin();
}

StepBounds SummaryRows::ByRow(StepBounds bounds) const {
  const auto renumber = [&](auto& each) {
    each.first_span = RowOf(each.first_span), each.end_span = RowOf(each.end_span);
  };
  for (StepBounds::Step& step : bounds.steps) {
    renumber(step);
    if (step.before) renumber(*step.before);
  }
  return bounds;
}

void SummaryRows::AddHostMatches(const RecordedJob& job, std::vector<Match>& matches) const {
  int group = -1, first = -1;
  for (size_t i = 0; i < matches.size(); ++i) {
    Match& match = matches[i];
    if (!rows.operations[i].has(SpanOperation::kMatchedOnHost) || match.group < 0) continue;
    if (std::exchange(group, match.group) != match.group) {
      const auto found = std::ranges::lower_bound(job.ranks, job.groups[group].members.front(), {}, &Rank::rank);
      first = found != job.ranks.end() ? found->index : -1;
    }
    const Span& span = rows.spans[rows.operations[i].span];
    match.state = Match::kWhole;
    match.waited_for = first;
    match.all_started_ns = JobTime{span.start_ns + span.wait_ns};
  }
}

}  // namespace ndtrace
