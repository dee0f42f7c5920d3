#include "daemon/node/recording/files.h"

#include <algorithm>
#include <fstream>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "daemon/node/recording/lifecycle.h"
#include "proto/roster.h"

namespace ndtrace {
namespace {

constexpr int64_t kSaveRetryNs = 5 * kSecond;
constexpr char kRestartNote[] = "The daemon was restarted during the recording; records from that time may be missing.";

// The message is empty if the file is missing or damaged.
template <typename Message>
Message LoadBesidePart(const Part& part, const char* name) {
  std::ifstream file(part.folder.parent_path() / name, std::ios::binary);
  Message message;
  return message.ParseFromString(std::string(std::istreambuf_iterator<char>(file), {})) ? message : Message();
}

// Oldest first.
std::vector<Part> FindStoredParts(const NodeOptions& options) {
  std::vector<Part> parts;
  std::error_code error;
  for (std::filesystem::directory_iterator it(options.state_dir, error), end; !error && it != end;
       it.increment(error)) {
    std::error_code ignored;
    if (!it->is_directory(ignored)) continue;
    if (it->path().filename() == kReportsFolder || it->path().filename() == kLedgersFolder) continue;
    absl::StatusOr<Capture> capture = OpenCapture(it->path());
    if (!capture.ok()) {
      options.log(absl::StrCat("passing over a folder: ", capture.status().message()));
      continue;
    }
    for (Part& part : capture->parts) {
      if (part.manifest.has_roster())
        *part.manifest.mutable_roster() = RosterFor(capture->roster, part.manifest.place());
      if (part.manifest.recording() == 0) options.log("passing over " + part.folder.string() + ": it has no manifest");
      // Without its manifest, nobody knows whose it is.
      if (part.manifest.recording() != 0) parts.push_back(std::move(part));
    }
  }
  const auto wall_ns = [](const Part& part) { return part.manifest.begin_ns() + part.manifest.host_to_wall_ns(); };
  std::ranges::sort(parts, {}, wall_ns);
  return parts;
}

void RestoreProcess(const NodeOptions& options, const pb::ProcessEntry& entry, bool same_boot, Job& job) {
  const uint64_t start_ticks = options.start_ticks(entry.pid());
  const LockedJob locked(job);
  TracedProcess& process = locked->processes[entry.instance()];
  process.instance = entry.instance();
  process.uid = job.id().uid;
  process.pid = entry.pid();
  process.start_ticks = entry.start_ticks();
  process.to_host_ns = entry.to_host_ns();
  if (entry.has_rank()) process.rank = GlobalRank{entry.rank()};
  process.world_size = entry.world_size();
  process.self_started |= entry.self_started();
  process.status.set_exiting(entry.exited());
  process.last_batch_at = process.last_operation_at = options.now();
  process.dead = !same_boot;
  process.MarkIfDead(start_ticks, options.now());
}

// This undoes RecordedProcess::ManifestEntry.
RecordedProcess FromManifestEntry(const pb::ProcessEntry& entry) {
  RecordedProcess recorded{.entry = entry, .began = !entry.tallies().empty(), .done = entry.finished()};
  for (pb::Tally& tally : *recorded.entry.mutable_tallies()) {
    for (const pb::Tally& own : entry.daemon_losses()) {
      if (own.kind() != tally.kind()) continue;
      for (const auto& [cause, count] : own.lost()) (*tally.mutable_lost())[cause] -= count;
    }
  }
  return recorded;
}

void RestoreRecording(const NodeOptions& options, const Part& part, bool same_boot, Job& job) {
  const auto request = LoadBesidePart<pb::StartRequest>(part, kRequestFile);
  const auto outcome = LoadBesidePart<pb::AutomaticCapture>(part, kOutcomeFile);
  const pb::Manifest& manifest = part.manifest;
  const LockedJob locked(job);
  locked->restart_count = manifest.restart_count();
  if (Recording* superseded = locked->running()) {
    superseded->head.set_end_ns(std::max(superseded->head.begin_ns(), manifest.begin_ns()));
  }
  Recording& recording = locked->recordings.emplace_back(
      Recording{manifest.recording(), std::shared_ptr<PartFolder>(new PartFolder{part.folder}), manifest});
  recording.head.clear_processes();
  for (const pb::ProcessEntry& entry : manifest.processes())
    recording.processes[entry.instance()] = FromManifestEntry(entry);
  recording.window.length = {manifest.skip_steps(), manifest.steps()};
  recording.window.counting = recording.window.length.in_steps() && manifest.default_limit();
  ApplyRequest(request, options.now() - recording.AgeNs(), *locked, recording);
  locked->captures.sampling.reset();  // It may have been stopped since. If not, another host's next sample renews it.
  if (recording.automatic) recording.automatic->MergeFrom(outcome);
  if (recording.ended()) return;
  if (std::ranges::count(manifest.notes(), kRestartNote) == 0) recording.head.add_notes(kRestartNote);
  // Times of this boot mean nothing on that recording's clock.
  if (!same_boot) recording.head.set_end_ns(manifest.begin_ns());
  recording.SaveBy(options.now());
}

}  // namespace

absl::Status SaveManifest(const NodeOptions& options, Job& job, PartFolder& folder) {
  const absl::MutexLock writing(&folder.manifest_mutex);
  pb::Manifest manifest;
  {
    const LockedJob locked(job);
    Recording* recording = locked->FindRecording(folder);
    if (recording == nullptr || !std::exchange(recording->save_at, std::nullopt)) return absl::OkStatus();
    recording->head.set_saved_ns(options.now());
    manifest = recording->Manifest();
  }
  absl::Status status = MakeFolders(folder.path);
  if (status.ok()) status = WriteManifest(folder.path, manifest);
  bool failed_before = false;
  if (const LockedJob locked(job); Recording* recording = locked->FindRecording(folder)) {
    failed_before = std::exchange(recording->save_failed, !status.ok());
    if (!status.ok()) recording->SaveBy(options.now() + kSaveRetryNs);
  }
  if (!status.ok() && !failed_before) options.log(std::string(status.message()));
  return status;
}

void SaveDueManifests(const JobTable& jobs, HostTime time) {
  for (const auto& job : jobs.List()) {
    std::vector<std::shared_ptr<PartFolder>> due;
    {
      const LockedJob locked(*job);
      for (const Recording& recording : locked->recordings) {
        if (recording.save_at && *recording.save_at <= time) due.push_back(recording.folder);
      }
    }
    for (const auto& folder : due) SaveManifest(jobs.options(), *job, *folder).IgnoreError();
  }
}

absl::Status SaveBesidePart(const PartFolder& folder, const char* name, const google::protobuf::MessageLite& message) {
  const std::filesystem::path path = folder.path.parent_path() / name;
  std::ofstream file(path, std::ios::binary);
  file << message.SerializeAsString();
  file.close();
  return file ? absl::OkStatus() : absl::ErrnoToStatus(errno, "cannot write " + path.string());
}

void DiscardRecording(const NodeOptions& options, Job& job, PartFolder& folder) {
  std::vector<std::shared_ptr<ProcessData>> writers;
  {
    const LockedJob locked(job);
    folder.discarded = true;
    std::erase_if(locked->recordings, [&](const Recording& each) { return each.folder.get() == &folder; });
    for (const auto& [instance, process] : locked->processes) writers.push_back(process.data);
  }
  // A write in progress finishes first, and a later one sees that the folder is discarded.
  for (const auto& writer : writers) writer->CloseFilesIn(folder);
  const absl::MutexLock writing(&folder.manifest_mutex);
  std::error_code ignored;
  std::filesystem::remove_all(options.single_recording ? folder.path : folder.path.parent_path(), ignored);
}

std::filesystem::path ReportFolder(const NodeOptions& options, uint64_t recording) {
  return options.state_dir / kReportsFolder / absl::StrFormat("%016x", recording);
}

void RestoreRecordings(JobTable& jobs) {
  const NodeOptions& options = jobs.options();
  std::error_code ignored;
  std::filesystem::remove_all(options.state_dir / kSnapshotsFolder, ignored);
  std::map<uint64_t, std::shared_ptr<Job>> owners;  // A process belongs to the first job that recorded it.
  for (const Part& part : FindStoredParts(options)) {
    const std::shared_ptr<Job> job =
        jobs.FindOrAdd({part.manifest.uid(), part.manifest.job(), part.manifest.attempt()});
    const bool same_boot = part.manifest.clock_id() == options.clock_id;
    for (const pb::ProcessEntry& entry : part.manifest.processes()) {
      RestoreProcess(options, entry, same_boot, *owners.try_emplace(entry.instance(), job).first->second);
    }
    RestoreRecording(options, part, same_boot, *job);
  }
}

}  // namespace ndtrace
