#include "daemon/output/export/write_trace.h"

#include <algorithm>
#include <atomic>
#include <deque>
#include <limits>

#include "absl/strings/str_cat.h"
#include "base/parallel.h"
#include "base/status.h"
#include "base/text.h"
#include "daemon/output/export/counter_tracks.h"
#include "daemon/output/export/rank_exporter.h"
#include "daemon/output/export/view.h"

namespace ndtrace {
namespace {

// The notes come first, then the overviews, then the ranks.
constexpr uint32_t kFirstOverviewOrder = 2;

struct RankToWrite {
  size_t axis_group;
  const AxisGroup::Entry* entry;
  bool with_host;  // A process with several GPUs has one set of host threads.
};

struct alignas(64) SequenceWriter {
  SequenceWriter(TraceFile& file, ExportFormat format, TraceSequence sequence, const TracePlan& plan)
      : buffer(file),
        sink(format == ExportFormat::kJson ? MakeJsonSink(buffer) : MakePerfettoSink(buffer, sequence)),
        tracks(*sink, buffer, sequence, plan.origin_ns, plan.max_bytes) {}

  TraceBuffer buffer;
  std::unique_ptr<Sink> sink;
  TrackWriter tracks;
};

std::vector<RankToWrite> ListRanks(const Timeline& timeline, const std::vector<AxisGroup>& axis_groups) {
  std::vector<RankToWrite> ranks;
  absl::flat_hash_set<std::pair<size_t, uint64_t>> processes;
  for (size_t group = 0; group < axis_groups.size(); ++group) {
    for (const AxisGroup::Entry& entry : axis_groups[group].entries) {
      const Rank& rank = timeline.ranks[entry.index];
      ranks.push_back({group, &entry, processes.emplace(rank.part, rank.files.instance).second});
    }
  }
  return ranks;
}

void WriteJobSteps(const ExportContext& context, TrackWriter::TrackGroup& overview) {
  TrackWriter::Track track(overview, 1, "all ranks");
  JobTime until_ns{std::numeric_limits<int64_t>::min()};
  for (const int number : StepsOf(context.timeline, context.scope)) {
    const JobStep& step = context.timeline.steps[number];
    if (context.scope.EndsBefore(step.start_ns)) break;
    // Ranks end a step at different times. Here a step lasts until the last of them has.
    const JobTime start_ns = std::max(step.start_ns, std::exchange(until_ns, step.end_ns));
    const uint32_t name = context.writer.InternName(StepSliceName(context.timeline, number));
    context.writer.AddSlice(track, {start_ns, step.end_ns - start_ns, name, Slice::kOverview});
  }
}

absl::Status WriteRank(ExportContext& context, Axis view, const std::vector<AxisGroup>& axis_groups,
                       const RankToWrite& each, size_t place) {
  const AxisGroup& axis_group = axis_groups[each.axis_group];
  const Rank& rank = context.timeline.ranks[each.entry->index];
  const auto order = [](size_t offset) { return static_cast<uint32_t>(kFirstOverviewOrder + offset); };
  const bool leads = each.entry == axis_group.entries.data();
  // Sequences reach the file in any order, so each defines the overviews that it uses.
  TrackWriter::TrackGroup& overview = context.overview;
  if (overview.order != order(each.axis_group)) overview = {{order(each.axis_group), axis_group.name}};
  if (view != kNoAxis && leads) WriteJobSteps(context, overview);
  TrackWriter::TrackGroup group = {{order(axis_groups.size() + place), each.entry->name, rank.rank}};
  RankExporter exporter(context, each.entry->index, group);
  if (view != kNoAxis) exporter.AddOverview(overview, each.entry->short_name, view);
  NDT_RETURN_IF_ERROR(exporter.WriteTracks(each.with_host));
  WriteCounterTracks(context, rank, group);
  return absl::OkStatus();
}

// Each note spans the whole trace, so that it can be read at any zoom.
void WriteNotes(const Timeline& timeline, std::vector<std::string> notes, TimeRange times, TrackWriter& writer) {
  TrackWriter::TrackGroup group = {
      {1, "About this trace" + (notes.empty() ? "" : ": " + Plural(notes.size(), "note"))}};
  TrackWriter::Track track(group, 1, "notes");
  notes.push_back(absl::StrCat("Mesh: ", timeline.mesh.ToString(), " (", timeline.mesh.source, ")"));
  for (const std::string& note : notes) {
    writer.AddSlice(track, {times.earliest, times.latest - times.earliest, writer.InternName(note), Slice::kNote});
  }
}

}  // namespace

absl::StatusOr<WrittenTrace> WriteTrace(const Timeline& timeline, const ExportOptions& options, const TracePlan& plan,
                                        TraceFile& file) {
  const std::vector<AxisGroup> axis_groups = ArrangeRanks(timeline, plan.scope.ranks, options.view);
  const std::vector<RankToWrite> ranks = ListRanks(timeline, axis_groups);
  const std::vector<GlobalRank> numbers = GlobalRanks(timeline, plan.scope.ranks);
  const absl::flat_hash_set<GlobalRank> shown(numbers.begin(), numbers.end());
  std::deque<SequenceWriter> writers;
  for (uint32_t i = 0; i < plan.sequences; ++i)
    writers.emplace_back(file, options.format, TraceSequence{i, plan.sequences}, plan);

  std::atomic<size_t> done = 0, cut_short = 0;
  NDT_RETURN_IF_ERROR(ParallelFor(writers.size(), [&](size_t sequence) {
    ExportContext context = {timeline, plan.scope, writers[sequence].tracks, shown, writers.size() == 1};
    for (size_t place = sequence; place < ranks.size() && !context.writer.full(); place += writers.size()) {
      if (options.progress) options.progress(done, ranks.size());
      NDT_RETURN_IF_ERROR(WriteRank(context, options.view, axis_groups, ranks[place], place));
      ++(context.writer.full() ? cut_short : done);
    }
    return absl::OkStatus();
  }));

  WrittenTrace written = {.share = ranks.empty() ? 1 : std::max(done + 0.5 * cut_short, 0.5) / ranks.size()};
  for (const SequenceWriter& writer : writers) {
    if (writer.tracks.times().empty()) continue;
    written.times.Add(writer.tracks.times().earliest);
    written.times.Add(writer.tracks.times().latest);
  }
  if (written.times.empty()) written.times.Add(plan.origin_ns);
  WriteNotes(timeline, plan.notes, written.times, writers.front().tracks);
  for (SequenceWriter& writer : writers) {
    writer.sink->Finish();
    writer.buffer.Flush();
    written.slices += writer.tracks.slices();
  }
  NDT_RETURN_IF_ERROR(file.status());
  return written;
}

}  // namespace ndtrace
