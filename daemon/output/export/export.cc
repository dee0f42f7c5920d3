#include "daemon/output/export/export.h"

#include <algorithm>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/status.h"
#include "base/text.h"
#include "daemon/output/export/counter_tracks.h"
#include "daemon/output/export/rank_exporter.h"
#include "daemon/output/export/view.h"

namespace ndtrace {
namespace {

struct TraceFormat {
  std::unique_ptr<Sink> (*make_sink)(TraceFile&);
  uint64_t default_max_bytes;
  uint64_t least_kernel_bytes;  // No kernel's slice is smaller.
};

// By ExportFormat. Perfetto's UI must hold the whole trace, several times its size, in 32-bit WebAssembly memory.
constexpr TraceFormat kTraceFormats[] = {{MakePerfettoSink, uint64_t{64} << 20, 32},
                                         {MakeJsonSink, uint64_t{128} << 20, 100}};
// The time that the UI takes to open a trace also grows with its number of tracks.
constexpr size_t kDefaultMaxRanks = 1024;

// "0-3,8", cut short if it is long.
std::string BriefList(const auto& numbers) {
  constexpr size_t kLongest = 60;
  const std::string text = FormatNumberList(numbers);
  const size_t cut = text.find(',', kLongest);
  return cut == std::string::npos ? text : text.substr(0, cut) + ",...";
}

absl::Status CheckOutputPath(const Timeline& timeline, const std::filesystem::path& path) {
  std::error_code error;
  if (!std::filesystem::exists(path, error)) return absl::OkStatus();
  const std::filesystem::path target = std::filesystem::canonical(path, error);
  if (target.extension() == ".pftrace" || target.extension() == ".json") return absl::OkStatus();
  for (const Part& part : timeline.capture.parts) {
    if (std::filesystem::equivalent(target.parent_path(), part.folder, error)) {
      return absl::FailedPreconditionError(
          absl::StrCat(path.string(), " belongs to the capture; choose another file with -o"));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Scope> RequestedScope(const Timeline& timeline, const ExportOptions& options) {
  if (options.view != kNoAxis && !timeline.mesh.known(options.view)) {
    return absl::FailedPreconditionError(
        absl::StrFormat("the %s axis cannot be told from this capture; declare it with --mesh, or leave out --view",
                        AxisName(options.view)));
  }
  if (!options.steps.empty() && options.steps.back() >= timeline.steps.size()) {
    return absl::OutOfRangeError(timeline.steps.empty() ? "no whole step was found in this capture; leave out --steps"
                                                        : absl::StrCat("there is no step ", options.steps.back(),
                                                                       "; choose among 0-", timeline.steps.size() - 1));
  }
  Scope scope = {.ranks = std::vector<size_t>(timeline.ranks.size()), .steps = options.steps};
  std::iota(scope.ranks.begin(), scope.ranks.end(), 0);
  if (!options.ranks.empty()) NDT_RETURN_IF_ERROR(KeepSelectedRanks(timeline, options.ranks, scope.ranks));
  return scope;
}

void NoteOmissions(const Timeline& timeline, const Scope& requested, const Scope& scope, const std::string& limit,
                   ExportResult& result) {
  std::vector<std::string> omissions;
  const auto omit = [&](const char* kind, std::string words) {
    result.left_out.emplace_back(kind);
    omissions.push_back(std::move(words));
  };
  if (!scope.host) omit("launches", "launches, API calls, host ranges and counters");
  if (!scope.kernels) omit("kernels", "compute kernels, copies and memsets");
  if (scope.steps != requested.steps) omit("steps", "all but steps " + BriefList(result.steps));
  if (scope.ranks != requested.ranks) {
    omit("ranks", absl::StrCat("all but ", Plural(result.ranks.size(), "rank"), " (", BriefList(result.ranks), ")"));
  }
  if (scope.until_ns) omit("time", "all after " + FormatDuration(*scope.until_ns - CaptureStart(timeline)));
  if (omissions.empty()) return;
  result.notes.push_back(absl::StrCat("Left out to stay within ", limit, ": ", absl::StrJoin(omissions, "; "),
                                      ". To get them, choose less with --ranks or --steps, or raise --max-size."));
}

void NoteGaps(const Timeline& timeline, const Scope& scope, std::vector<std::string>& notes) {
  std::vector<GlobalRank> digest_only;
  std::vector<GlobalRank> lossy;
  for (const size_t index : scope.ranks) {
    const Rank& rank = timeline.ranks[index];
    if (rank.files.segments.empty() && scope.kernels) digest_only.push_back(rank.rank);
    if (rank.lost_records() > 0) lossy.push_back(rank.rank);
  }
  if (!digest_only.empty()) {
    notes.push_back(absl::StrCat("The capture has only phases and communication kernels for ranks ",
                                 BriefList(digest_only),
                                 ". While the daemons hold the recording, `ndtrace-cli fetch --ranks R -o CAPTURE` "
                                 "adds the other kernels."));
  }
  if (!lossy.empty()) {
    notes.push_back(absl::StrCat("Ranks ", BriefList(lossy),
                                 " lost records, so a gap need not be idle time. `ndtrace-cli report` counts them."));
  }
  if (!timeline.missing_ranks.empty()) {
    notes.push_back(absl::StrCat("Ranks ", BriefList(timeline.missing_ranks), " are not in the capture."));
  }
  for (const std::string& warning : timeline.warnings) notes.push_back(Printable(warning));
}

// A first step that compiles and connects can squeeze all the others into a corner of the screen.
void NoteLongWarmUp(const Timeline& timeline, const std::vector<int>& steps, std::vector<std::string>& notes) {
  int64_t warm_up_ns = 0;
  int64_t steady_ns = 0;
  std::vector<int> steady;
  for (const int number : steps) {
    const JobStep& step = timeline.steps[number];
    (step.warm_up ? warm_up_ns : steady_ns) += step.duration_ns;
    if (!step.warm_up) steady.push_back(number);
  }
  if (steady.empty() || warm_up_ns <= steady_ns) return;
  notes.push_back("Warm-up takes longer than all other steps together. To leave it out, add --steps " +
                  BriefList(steady));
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

// Returns about what share of the scope was written before the file was full.
absl::StatusOr<double> WriteRanks(ExportContext& context, const ExportOptions& options) {
  const std::vector<AxisGroup> axis_groups = ArrangeRanks(context.timeline, context.scope.ranks, options.view);
  const size_t count = context.scope.ranks.size();
  size_t done = 0;
  // The notes come first, then the overviews, then the ranks.
  uint32_t overview_order = 2;
  for (const AxisGroup& axis_group : axis_groups) {
    TrackWriter::TrackGroup overview = {{overview_order++, axis_group.name}};
    if (options.view != kNoAxis) WriteJobSteps(context, overview);
    for (const AxisGroup::Entry& entry : axis_group.entries) {
      if (options.progress) options.progress(done, count);
      const auto order = static_cast<uint32_t>(2 + axis_groups.size() + done);
      TrackWriter::TrackGroup group = {{order, entry.name, context.timeline.ranks[entry.index].rank}};
      RankExporter exporter(context, entry.index, group);
      if (options.view != kNoAxis) exporter.AddOverview(overview, entry.short_name, options.view);
      NDT_RETURN_IF_ERROR(exporter.WriteTracks());
      WriteCounterTracks(context, context.timeline.ranks[entry.index], group);
      if (context.writer.full()) return (done + 0.5) / count;
      ++done;
    }
  }
  return 1.0;
}

// Each note spans the whole trace, so that it can be read at any zoom.
void WriteNotes(const Timeline& timeline, std::vector<std::string> notes, JobTime origin_ns, TrackWriter& writer) {
  TimeRange times = writer.times();
  if (times.empty()) times.Add(origin_ns);
  TrackWriter::TrackGroup group = {
      {1, "About this trace" + (notes.empty() ? "" : ": " + Plural(notes.size(), "note"))}};
  TrackWriter::Track track(group, 1, "notes");
  notes.push_back(absl::StrCat("Mesh: ", timeline.mesh.ToString(), " (", timeline.mesh.source, ")"));
  for (const std::string& note : notes) {
    writer.AddSlice(track, {times.earliest, times.latest - times.earliest, writer.InternName(note), Slice::kNote});
  }
}

// Avoids an attempt that cannot fit.
bool KernelsCannotFit(const Timeline& timeline, const Scope& scope, uint64_t max_kernels) {
  uint64_t kernels = 0;
  for (const size_t index : scope.ranks) {
    if (!timeline.ranks[index].files.segments.empty()) kernels += timeline.ranks[index].head().kernels();
  }
  return scope.steps.empty() && kernels > max_kernels;
}

}  // namespace

absl::Status KeepSelectedRanks(const Timeline& timeline, const std::string& selection, std::vector<size_t>& indices) {
  const std::vector<GlobalRank> held = GlobalRanks(timeline, indices);
  NDT_ASSIGN_OR_RETURN(const std::vector<GlobalRank> chosen, SelectRanks(selection, timeline.mesh));
  const absl::flat_hash_set<GlobalRank> wanted(chosen.begin(), chosen.end());
  std::erase_if(indices, [&](size_t index) { return !wanted.contains(timeline.ranks[index].rank); });
  if (!indices.empty()) return absl::OkStatus();
  return absl::NotFoundError(
      absl::StrCat("the capture holds none of the ranks '", selection, "'; choose among ", BriefList(held)));
}

// An attempt ends as soon as it passes the limit, so a few of them cost little, and no estimate of sizes can be wrong.
absl::StatusOr<ExportResult> Export(const Timeline& timeline, const ExportOptions& options) {
  const TraceFormat& format = kTraceFormats[static_cast<int>(options.format)];
  const uint64_t max_bytes = options.max_bytes.value_or(format.default_max_bytes);
  NDT_RETURN_IF_ERROR(CheckOutputPath(timeline, options.path));
  NDT_ASSIGN_OR_RETURN(const Scope requested, RequestedScope(timeline, options));
  std::optional<Scope> scope = requested;
  std::string limit = FormatBytes(max_bytes);
  if (!options.max_bytes && options.ranks != "all" && KeepRanks(timeline, *scope, options.view, kDefaultMaxRanks)) {
    absl::StrAppend(&limit, " and ", Plural(kDefaultMaxRanks, "rank"));
  }
  if (KernelsCannotFit(timeline, *scope, max_bytes / format.least_kernel_bytes)) {
    scope->host = scope->kernels = false;
  }
  JobTime origin_ns = CaptureStart(timeline);
  while (scope) {
    ExportResult result = {.ranks = GlobalRanks(timeline, scope->ranks), .steps = StepsOf(timeline, *scope)};
    NoteOmissions(timeline, requested, *scope, limit, result);
    NoteGaps(timeline, *scope, result.notes);
    NoteLongWarmUp(timeline, result.steps, result.notes);

    TraceFile file;
    NDT_RETURN_IF_ERROR(file.Open(options.path));
    const std::unique_ptr<Sink> sink = format.make_sink(file);
    TrackWriter writer(*sink, file, origin_ns, max_bytes);
    ExportContext context = {timeline, *scope, writer, {result.ranks.begin(), result.ranks.end()}};
    NDT_ASSIGN_OR_RETURN(const double share, WriteRanks(context, options));
    WriteNotes(timeline, result.notes, origin_ns, writer);
    sink->Finish();
    NDT_RETURN_IF_ERROR(file.status());

    if (writer.full()) {
      scope = ShrinkScope(timeline, *scope, options.view, share);
    } else if (writer.times().earliest >= origin_ns) {
      NDT_RETURN_IF_ERROR(file.Commit());
      result.bytes = file.size();
      result.slices = writer.slices();
      return result;
    }
    // Perfetto drops what has a negative time, and a launch may precede all that a capture says of its start.
    origin_ns = std::min(origin_ns, JobTime{writer.times().earliest});
  }
  return absl::ResourceExhaustedError(
      absl::StrCat("not even a part of one rank fits in ", FormatBytes(max_bytes), "; raise --max-size"));
}

}  // namespace ndtrace
