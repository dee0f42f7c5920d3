#include "daemon/output/export/export.h"

#include <algorithm>
#include <numeric>
#include <thread>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/status.h"
#include "base/text.h"
#include "daemon/output/export/write_trace.h"

namespace ndtrace {
namespace {

struct TraceFormat {
  uint32_t most_sequences;  // Each holds the rows of a rank.
  uint64_t default_max_bytes;
  uint64_t least_kernel_bytes;  // No kernel's slice is smaller.
};

// By ExportFormat. Perfetto's UI must hold the whole trace, several times its size, in 32-bit WebAssembly memory.
constexpr TraceFormat kTraceFormats[] = {{4, uint64_t{64} << 20, 32}, {1, uint64_t{128} << 20, 100}};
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

// A trace of the default size is soon written, and with one sequence it has the same bytes on every machine.
uint32_t SequencesOf(const TraceFormat& format, uint64_t max_bytes, const Scope& scope) {
  if (max_bytes <= format.default_max_bytes) return 1;
  const size_t useful = std::min<size_t>(std::thread::hardware_concurrency(), scope.ranks.size());
  return std::clamp<size_t>(useful, 1, format.most_sequences);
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
    const TracePlan plan = {*scope, result.notes, origin_ns, max_bytes, SequencesOf(format, max_bytes, *scope)};
    NDT_ASSIGN_OR_RETURN(const WrittenTrace written, WriteTrace(timeline, options, plan, file));

    if (file.size() > max_bytes) {
      scope = ShrinkScope(timeline, *scope, options.view, written.share);
    } else if (written.times.earliest >= origin_ns) {
      NDT_RETURN_IF_ERROR(file.Commit());
      result.bytes = file.size();
      result.slices = written.slices;
      return result;
    }
    // Perfetto drops what has a negative time, and a launch may precede all that a capture says of its start.
    origin_ns = std::min(origin_ns, JobTime{written.times.earliest});
  }
  return absl::ResourceExhaustedError(
      absl::StrCat("not even a part of one rank fits in ", FormatBytes(max_bytes), "; raise --max-size"));
}

}  // namespace ndtrace
