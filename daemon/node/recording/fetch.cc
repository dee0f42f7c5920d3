#include "daemon/node/recording/fetch.h"

#include <set>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "base/text.h"
#include "daemon/node/recording/files.h"
#include "daemon/store/counters.h"
#include "proto/roster.h"

namespace ndtrace {
namespace {

// A segment that is still growing is sent up to its last whole block, so that it does not look cut off.
uint64_t BytesToSend(const std::filesystem::path& segment, bool growing) {
  std::error_code error;
  const uint64_t size = std::filesystem::file_size(segment, error);
  if (error) return 0;
  if (!growing) return size;
  const absl::StatusOr<BlockReader> reader = BlockReader::Open(segment);
  if (!reader.ok() || reader->blocks().empty()) return 0;
  return reader->blocks().back().offset + reader->blocks().back().stored_bytes;
}

absl::Status ListFiles(const std::filesystem::path& folder, const pb::FetchRequest& request, PartFiles& result) {
  const std::set<int> ranks(request.ranks().begin(), request.ranks().end());
  Part part{.folder = folder, .manifest = result.head.manifest()};
  // A disk too full for the folder still leaves the manifest in memory, with the losses.
  part.processes = ListProcesses(folder).value_or(std::vector<ProcessFiles>());
  const bool digested = result.head.digest_problem().empty();
  bool any_wanted = false;
  for (const ProcessFiles& files : part.processes) {
    const pb::ProcessEntry& entry = part.Entry(files.instance);
    pb::FileHead head;
    head.set_instance(files.instance);
    if (digested && !files.digest.empty()) result.files.push_back({head, files.digest});
    // The rank of a process without one is inferred only when the capture is read, so it may be any that was asked for.
    const bool wanted = ranks.empty() || !entry.has_rank() || ranks.contains(entry.rank());
    any_wanted |= wanted;
    if (digested && (!wanted || request.digests_only())) continue;
    for (const std::filesystem::path& segment : files.segments) {
      uint32_t number = 0;
      if (!absl::SimpleAtoi(segment.stem().extension().string().substr(1), &number)) continue;
      head.set_segment(number);
      head.set_bytes(BytesToSend(segment, !entry.finished() && &segment == &files.segments.back()));
      if (head.bytes() > 0) result.files.push_back({head, segment});
    }
  }
  if (ranks.empty() || any_wanted || RosterSize(part.manifest.roster()) > 1) return absl::OkStatus();
  std::vector<int> present;
  for (const ProcessFiles& files : part.processes) present.push_back(part.Entry(files.instance).rank());
  return absl::NotFoundError(absl::StrCat("the recording has none of those ranks; it has ",
                                          present.empty() ? "none at all" : FormatNumberList(present)));
}

// Makes a part whose segments outlast their removal from a rolling recording.
absl::StatusOr<std::shared_ptr<const std::filesystem::path>> LinkSegments(const NodeOptions& options,
                                                                          const PartFolder& part,
                                                                          const pb::Manifest& manifest) {
  std::shared_ptr<const std::filesystem::path> folder(
      new std::filesystem::path(options.state_dir / kSnapshotsFolder / PartName(RandomId())),
      [](const std::filesystem::path* path) {
        std::error_code ignored;
        std::filesystem::remove_all(*path, ignored);
        delete path;
      });
  NDT_RETURN_IF_ERROR(MakeFolders(*folder));
  NDT_RETURN_IF_ERROR(WriteManifest(*folder, manifest));
  NDT_ASSIGN_OR_RETURN(const std::vector<ProcessFiles> processes, ListProcesses(part.path));
  for (const ProcessFiles& files : processes) {
    // Segments go oldest first, so linking the newest first leaves no gap.
    for (size_t i = files.segments.size(); i-- > 0;) {
      const std::filesystem::path& segment = files.segments[i];
      if (link(segment.c_str(), (*folder / segment.filename()).c_str()) == 0) continue;
      if (errno == ENOENT) break;
      return absl::ErrnoToStatus(errno, "cannot make hard links in the daemon's state folder for a snapshot");
    }
  }
  return folder;
}

}  // namespace

absl::StatusOr<PartFiles> PrepareFetch(const JobTable& jobs, const Caller& caller, const pb::FetchRequest& request) {
  const NodeOptions& options = jobs.options();
  NDT_ASSIGN_OR_RETURN(const std::shared_ptr<Job> job,
                       SelectJob(jobs, caller, request.job(), pb::PeerFind::FETCH, request.recording()));
  NDT_RETURN_IF_ERROR(SelectRecording(options, *LockedJob(*job), request.recording()).status());
  NDT_RETURN_IF_ERROR(options.check_disk());
  PartFiles result;
  std::shared_ptr<PartFolder> folder;
  bool rolling = false;
  {
    const LockedJob locked(*job);
    NDT_ASSIGN_OR_RETURN(Recording* const recording, SelectRecording(options, *locked, request.recording()));
    // The manifest is taken before the files are listed, so that its totals never count records that they still lack.
    *result.head.mutable_manifest() = recording->Manifest();
    recording->fetched_after_end |= recording->ended();
    recording->fetched_at = jobs.now();
    folder = recording->folder;
    rolling = recording->keep_ns != 0;
  }
  const absl::MutexLock digesting(&folder->digest_mutex);
  SaveManifest(options, *job, *folder).IgnoreError();
  if (rolling) {
    NDT_ASSIGN_OR_RETURN(result.snapshot, LinkSegments(options, *folder, result.head.manifest()));
  }
  const std::filesystem::path& part = result.snapshot ? *result.snapshot : folder->path;
  const absl::Status status = options.write_digests ? options.write_digests(part) : absl::OkStatus();
  if (!status.ok()) {
    result.head.set_digest_problem(status.message().empty() ? "no reason given" : absl::StrCat(status.message()));
  }
  NDT_RETURN_IF_ERROR(ListFiles(part, request, result));
  if (std::error_code error; request.counters() && std::filesystem::exists(CountersPath(folder->path), error)) {
    result.files.push_back({{}, CountersPath(folder->path)});
    result.files.back().head.set_counters(true);
  }
  if (const LockedJob locked(*job); Recording* recording = locked->FindRecording(*folder)) {
    recording->fetched_at = jobs.now();
    recording->disk_bytes_exact = false;
  }
  return result;
}

}  // namespace ndtrace
