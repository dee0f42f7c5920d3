#include "daemon/output/tables/row.h"

#include <algorithm>
#include <tuple>

#include "absl/strings/str_format.h"
#include "base/status.h"
#include "base/text.h"
#include "daemon/output/export/rank_activities.h"

namespace ndtrace {
namespace {

// Finds the span that an activity went into. A thread's spans follow each other in order of launch, and those of one
// graph launch in order of start.
class SpanFinder {
 public:
  explicit SpanFinder(const std::vector<Span>& spans) {
    for (uint32_t i = 0; i < spans.size(); ++i) {
      keys_.emplace_back(spans[i].kind, spans[i].thread, spans[i].launch_ns, spans[i].start_ns, i);
    }
    std::ranges::sort(keys_);
  }

  std::optional<uint32_t> Find(Span::Kind kind, uint32_t thread, int64_t launch_ns, int64_t start_ns) const {
    const auto next = std::ranges::upper_bound(keys_, Key(kind, thread, launch_ns, start_ns, UINT32_MAX));
    if (next == keys_.begin()) return std::nullopt;
    const auto& [own_kind, own_thread, own_launch_ns, own_start_ns, span] = *std::prev(next);
    if (own_kind != kind || own_thread != thread) return std::nullopt;
    return span;
  }

 private:
  using Key = std::tuple<uint8_t, uint32_t, int64_t, int64_t, uint32_t>;
  std::vector<Key> keys_;
};

void SetLabel(const SpanLabel* label, TableRow& row) {
  row.labelled = label != nullptr;
  row.label = label != nullptr ? *label : SpanLabel();
  row.step = row.label.step;
}

TableRow CommunicationRow(const TableSource& source, size_t index, const RankTimeline& data, size_t kernel) {
  const Span& span = data.digest.spans[kernel];
  TableRow row = {.source = source, .index = index, .data = &data, .duration_ns = span.duration_ns, .kernel = kernel};
  if (span.launch_ns != 0) row.launch_ns = JobTime{span.launch_ns};
  if (!span.has(Span::kUnfinished)) row.start_ns = JobTime{span.start_ns};
  SetLabel(&data.labels[kernel], row);
  return row;
}

// -1 outside the rank's steps.
int StepAt(const RankTimeline& data, JobTime time) {
  const auto step = std::ranges::upper_bound(data.steps, time, {}, &RankStep::end_ns);
  return step != data.steps.end() && step->start_ns <= time ? step->step : -1;
}

std::string_view KindName(const Work& work, Span::Kind kind) {
  if (work.kind != pb::ACTIVITY_KERNEL) return work.kind == pb::ACTIVITY_MEMSET ? "memset" : "copy";
  return kind == Span::kCommunication ? "communication" : "compute";
}

}  // namespace

absl::Status ReadRankRow(TableSource& source, size_t index, TakeRow take) {
  TableRow row = {.source = source, .index = index};
  if (row.head().last_end_ns() != 0) {
    row.start_ns = row.clock()(ProcessTime{row.head().first_start_ns()});
    row.duration_ns = row.head().last_end_ns() - row.head().first_start_ns();
  }
  take(row);
  return absl::OkStatus();
}

absl::Status ReadStepRows(TableSource& source, size_t index, TakeRow take) {
  NDT_ASSIGN_OR_RETURN(const RankTimeline data, source.timeline.Load(index));
  RankProfiler profiler(source.timeline, index);
  profiler.Add(data);
  const RankProfile profile = std::move(profiler).Finish();
  for (const RankStep& step : data.steps) {
    const StepProfile& own = profile.steps[step.step];
    const TableRow row = {.source = source,
                          .index = index,
                          .start_ns = step.start_ns,
                          .duration_ns = static_cast<int64_t>(own.duration_ns),
                          .step = step.step,
                          .profile = &own};
    if (!take(row)) break;
  }
  return absl::OkStatus();
}

absl::Status ReadPhaseRows(TableSource& source, size_t index, TakeRow take) {
  NDT_ASSIGN_OR_RETURN(const RankTimeline data, source.timeline.Load(index));
  for (const Pass& pass : data.passes) {
    TableRow row = {.source = source,
                    .index = index,
                    .data = &data,
                    .start_ns = pass.start_ns,
                    .duration_ns = pass.end_ns - pass.start_ns,
                    .pass = &pass};
    const SpanLabel label = {.phase = pass.phase,
                             .source = pass.source,
                             .step = pass.step,
                             .microbatch = pass.microbatch,
                             .chunk = pass.chunk};
    SetLabel(&label, row);
    if (!take(row)) return absl::OkStatus();
  }
  for (size_t span = 0; span < data.labels.size(); ++span) {
    if (data.digest.spans[span].communicates() && !take(CommunicationRow(source, index, data, span))) break;
  }
  return absl::OkStatus();
}

absl::Status ReadOperationRows(TableSource& source, size_t index, TakeRow take) {
  NDT_ASSIGN_OR_RETURN(const RankTimeline data, source.timeline.Load(index));
  const CallSiteIndex sites(source.timeline.ranks[index].digest.ReadStacks(), pb::STACK_OPERATION);
  for (size_t operation = 0; operation < data.digest.operations.size(); ++operation) {
    TableRow row = CommunicationRow(source, index, data, data.digest.operations[operation].span);
    row.operation = operation;
    row.site = sites.Find(data.digest.operations[operation].span);
    const int group = data.matches[operation].group;
    const std::string hash = group < 0 ? "" : absl::StrFormat("%016x", source.timeline.groups[group].hash);
    row.name = hash;
    if (!take(row)) break;
  }
  return absl::OkStatus();
}

absl::Status ReadRangeRows(TableSource& source, size_t index, TakeRow take) {
  NDT_ASSIGN_OR_RETURN(const RankTimeline data, source.timeline.Load(index));
  std::vector<const ProjectedRange*> projected(data.digest.ranges.size());
  for (const ProjectedRange& each : data.ranges) projected[each.range] = &each;
  for (size_t i = 0; i < projected.size(); ++i) {
    const Range& range = data.digest.ranges[i];
    const std::string name = Printable(data.digest.range_names[range.name]);
    const TableRow row = {.source = source,
                          .index = index,
                          .start_ns = JobTime{range.begin_ns},
                          .duration_ns = range.duration_ns,
                          .step = projected[i] != nullptr ? StepAt(data, projected[i]->start_ns) : -1,
                          .name = name,
                          .range = &range,
                          .projected = projected[i]};
    if (!take(row)) break;
  }
  return absl::OkStatus();
}

absl::Status ReadStackRows(TableSource& source, size_t index, TakeRow take) {
  const Stacks stacks = source.timeline.ranks[index].digest.ReadStacks();
  if (stacks.rows.empty()) return absl::OkStatus();
  NDT_ASSIGN_OR_RETURN(const RankTimeline data, source.timeline.Load(index));
  TableRow row = {.source = source, .index = index};
  for (const StackSample& sample : stacks.rows) {
    if (sample.is_call_site()) continue;
    const CallSiteIndex::Site site = CallSiteIndex::Describe(stacks.table, sample.stack);
    row.start_ns = row.clock()(ProcessTime{sample.time_ns - sample.duration_ns});
    row.duration_ns = sample.duration_ns;
    row.step = StepAt(data, row.clock()(ProcessTime{sample.time_ns}));
    row.site = &site;
    row.sample = &sample;
    if (!take(row)) break;
  }
  return absl::OkStatus();
}

absl::Status ReadCounterRows(TableSource& source, size_t index, TakeRow take) {
  const Timeline& timeline = source.timeline;
  const absl::StatusOr<std::vector<RankCounter>> counters = ReadCountersOfRank(timeline, timeline.ranks[index]);
  if (!counters.ok()) {
    source.Note(absl::StrFormat("The table counters lacks a host: %s.", counters.status().message()));
    return absl::OkStatus();
  }
  const StepList& steps = timeline.step_bounds[index].steps;
  for (const RankCounter& counter : *counters) {
    for (size_t sample = 0; sample < counter.samples.size(); ++sample) {
      const JobTime time = counter.samples[sample].time;
      const auto step = std::ranges::upper_bound(steps, time, {}, &StepBounds::Step::end_ns);
      TableRow row = {
          .source = source, .index = index, .start_ns = time, .counter = &counter, .counter_sample = sample};
      if (step != steps.end() && step->start_ns <= time) row.step = timeline.JobStepOf(index, step - steps.begin());
      if (!take(row)) return absl::OkStatus();
    }
  }
  return absl::OkStatus();
}

absl::Status ReadKernelRows(TableSource& source, size_t index, TakeRow take) {
  const Rank& rank = source.timeline.ranks[index];
  if (rank.files.segments.empty()) return absl::OkStatus();
  NDT_ASSIGN_OR_RETURN(const RankTimeline data, source.timeline.Load(index));
  NDT_ASSIGN_OR_RETURN(ProcessReader reader, ProcessReader::Open(rank.files.segments));
  const RankActivities own(rank, reader.definitions());
  const SpanFinder finder(data.digest.spans);
  const CallSiteIndex sites = CallSiteIndex::OfLaunches(rank, reader);
  std::vector<std::string> names;
  for (const std::string& name : reader.definitions().names()) names.push_back(Printable(Demangle(name)));

  TableRow row = {.source = source, .index = index};
  const RankClock& to_job = row.clock();
  uint64_t count = 0;
  bool wanted = true;
  reader.ReadWork([&](std::span<const Work> chunk) {
    for (const Work& work : chunk) {
      if (!wanted || !own.Contains(work)) continue;
      const JobTime start_ns = to_job(ProcessTime{work.start_ns});
      row.launch_ns = work.launch_ns == 0 ? std::nullopt : std::optional(to_job(ProcessTime{work.launch_ns}));
      row.start_ns = work.unfinished ? std::nullopt : std::optional(start_ns);
      row.duration_ns = work.end_ns - work.start_ns;
      const auto span = finder.Find(own.KindOf(work), work.thread, row.launch_ns.value_or(JobTime{}), start_ns);
      SetLabel(span ? &data.labels[*span] : nullptr, row);
      row.work = &work;
      row.site = sites.Find(work.correlation());
      row.kind = KindName(work, own.KindOf(work));
      row.name = names[own.NameOf(work)];
      ++count;
      wanted = take(row);
    }
  });
  const uint64_t expected = rank.head().kernels() + rank.head().copies() + rank.head().memsets();
  if (wanted && count != expected) {
    source.Note(absl::StrFormat("The table kernels has %d of the %d rows of rank %d, whose segments are damaged.",
                                count, expected, rank.rank));
  }
  return absl::OkStatus();
}

}  // namespace ndtrace
