#include <algorithm>
#include <iostream>
#include <set>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "base/system.h"
#include "base/text.h"
#include "cli/commands.h"
#include "cli/replies.h"
#include "daemon/analysis/hang/hang.h"
#include "daemon/digest/digest_file.h"
#include "daemon/store/download.h"
#include "daemon/timeline/job/warnings.h"

namespace ndtrace {
namespace {

constexpr size_t kSampledRanks = 8;
constexpr size_t kSuspectRanks = 24;
constexpr size_t kRanksOfAFinding = 8;

// Returns the capture's folder.
absl::StatusOr<std::filesystem::path> FetchParts(const Client& client, const pb::FetchRequest& request,
                                                 const std::filesystem::path& output) {
  Download download(output);
  NDT_RETURN_IF_ERROR(client.Fetch(request, download));
  std::cerr << FormatFailedHosts(download.failed());
  for (const auto& [part, problem] : download.undigested()) {
    std::cerr << "Making the digests here, as the daemon could not: " << Printable(problem) << "\n";
    WriteDigests(part).IgnoreError();  // The report meets the same fault, and names it.
  }
  return download.folder();
}

// Ranks spread evenly over the job, and so over its slowest-varying axis, and then the suspects.
std::set<int> SampledAndSuspectRanks(const Timeline& timeline, const Report& report, size_t count) {
  std::set<int> ranks;
  for (size_t i = 0; i < count; ++i) ranks.insert(timeline.ranks[i * timeline.ranks.size() / count].rank);
  const size_t most = ranks.size() + kSuspectRanks;
  for (const Finding& finding : report.findings) {
    // A finding may name a whole pipeline stage, and must leave room for the next.
    for (size_t i = 0; i < std::min(finding.ranks.global.size(), kRanksOfAFinding) && ranks.size() < most; ++i) {
      ranks.insert(finding.ranks.global[i]);
    }
  }
  return ranks;
}

// Brings the kernels of a few ranks, from their hosts alone.
absl::Status FetchSample(const Client& client, pb::FetchRequest request, const std::filesystem::path& folder,
                         const Timeline& timeline, const Report& report) {
  const std::set<int> chosen =
      SampledAndSuspectRanks(timeline, report, std::min<size_t>(kSampledRanks, request.small_job()));
  const pb::Roster& roster = timeline.capture.roster;
  request.mutable_job()->clear_hosts();
  for (const Rank& rank : timeline.ranks) {
    if (!chosen.contains(rank.rank) || !rank.files.segments.empty()) continue;
    const Part& part = timeline.capture.parts[rank.part];
    // Daemons go by the launcher's ranks.
    const pb::ProcessEntry& entry = part.Entry(rank.files.instance);
    request.add_ranks(entry.has_rank() ? entry.rank() : rank.rank);
    request.set_recording(part.manifest.recording());
    if (part.manifest.place() >= roster.entries_size()) continue;
    request.mutable_job()->add_hosts(roster.entries(part.manifest.place()).address());
  }
  return request.ranks().empty() ? absl::OkStatus() : FetchParts(client, request, folder).status();
}

void PrintWhichRanksHaveKernels(const Timeline& timeline, const std::string& folder, const std::vector<int>& asked) {
  std::vector<GlobalRank> with_kernels, lacking;
  for (const int rank : asked) lacking.push_back(GlobalRank{rank});
  for (const Rank& rank : timeline.ranks) {
    const ProcessFiles& files = rank.files;
    std::error_code error;
    if (files.segments.empty() &&
        !std::filesystem::exists(SegmentPath(timeline.capture.parts[rank.part].folder, files.instance, 0), error)) {
      continue;
    }
    with_kernels.push_back(rank.rank);
    std::erase(lacking, rank.rank);
  }
  if (!lacking.empty()) std::cerr << "No host sent the kernels of " << NameRanks(lacking) << ".\n";
  if (with_kernels.size() == timeline.ranks.size()) return;
  std::cerr << "It has the summaries of " << Plural(timeline.ranks.size(), "rank") << ", and the kernels of "
            << (with_kernels.empty() ? "none" : NameRanks(with_kernels)) << ". For more: ndtrace-cli fetch -o "
            << folder << " --ranks LIST (or all)\n";
}

// A job that was never recorded still has ledgers worth saving, if it has stalled or some of it has died.
absl::Status FetchLedgersAlone(const Client& client, const FetchOptions& options, const absl::Status& no_recording) {
  const absl::StatusOr<pb::JobSnapshot> snapshot = client.Snapshot(options.control.job);
  const absl::StatusOr<Hang> hang = snapshot.ok() ? AnalyseHang(*snapshot) : snapshot.status();
  if (!hang.ok() || hang->findings.empty()) return no_recording;
  NDT_ASSIGN_OR_RETURN(const std::filesystem::path folder,
                       options.output.empty() ? MakeCaptureFolder(snapshot->name()) : options.output);
  NDT_RETURN_IF_ERROR(SaveSnapshot(folder, *snapshot));
  std::cerr << "The job has no recording. Its last ledgers are saved in " << Printable(folder.string())
            << ", for `ndtrace-cli hang`.\n";
  return PrintHang(*snapshot, folder, options.control.json, folder).status();
}

// Where a rank's end is missing, `hang` may tell why.
void AddLedgers(const Client& client, pb::JobSelector job, const Timeline& timeline,
                const std::filesystem::path& folder) {
  const pb::Manifest& first = timeline.capture.parts.front().manifest;
  const bool cut_short = !std::ranges::all_of(timeline.ranks, &Rank::complete);
  if (first.end_ns() == 0 || !cut_short || !timeline.capture.missing_hosts.empty()) return;
  job.set_name(first.job());
  const absl::StatusOr<pb::JobSnapshot> snapshot = client.Snapshot(job);
  if (snapshot.ok() && snapshot->attempt() == first.attempt()) SaveSnapshot(folder, *snapshot).IgnoreError();
}

}  // namespace

absl::Status RunFetch(const FetchOptions& options) {
  RaiseOpenFileLimit();  // One file is open for each host.
  NDT_ASSIGN_OR_RETURN(const Client client, Client::Connect(options.control.runtime_dir));
  const std::vector<int> asked = options.ranks.value_or(std::vector<int>());
  pb::FetchRequest request;
  request.set_counters(true);
  *request.mutable_job() = options.control.job;
  request.mutable_ranks()->Assign(asked.begin(), asked.end());
  request.set_small_job(options.ranks ? 0 : options.small_job);
  request.set_timeout_ns(options.timeout_ns);
  request.set_recording(options.recording);
  if (options.recording == 0) {
    NDT_ASSIGN_OR_RETURN(const std::optional<SavedRecording> saved, RecordingIn(options.output));
    if (saved && (options.ranks || saved->lacks_hosts)) request.set_recording(saved->id);
  }

  const absl::StatusOr<std::filesystem::path> fetched = FetchParts(client, request, options.output);
  if (absl::IsFailedPrecondition(fetched.status()) && request.recording() == 0) {
    return FetchLedgersAlone(client, options, fetched.status());
  }
  NDT_ASSIGN_OR_RETURN(const std::filesystem::path folder, fetched);
  std::cerr << "Saved in " << Printable(folder.string()) << "\n";
  NDT_ASSIGN_OR_RETURN(const Timeline timeline, Timeline::Open(folder, {}));
  NDT_ASSIGN_OR_RETURN(const Report report, Analyse(timeline));
  PrintReport(timeline, report, {.capture = folder, .json = options.control.json, .name_capture = true});
  std::fflush(stdout);
  const bool snapshot = IsSnapshot(timeline.capture);
  if (!options.ranks && !snapshot) {
    const absl::Status status = FetchSample(client, request, folder, timeline, report);
    if (!status.ok()) std::cerr << "No kernels were fetched: " << Printable(absl::StrCat(status.message())) << "\n";
  }
  AddLedgers(client, options.control.job, timeline, folder);
  PrintWhichRanksHaveKernels(timeline, snapshot ? "NEW_FOLDER" : Printable(folder.string()), asked);
  return absl::OkStatus();
}

}  // namespace ndtrace
