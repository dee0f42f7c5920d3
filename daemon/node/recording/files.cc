#include "daemon/node/recording/files.h"

#include <fstream>

#include "absl/strings/str_format.h"

namespace ndtrace {
namespace {

constexpr int64_t kSaveRetryNs = 5 * kSecond;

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

}  // namespace ndtrace
