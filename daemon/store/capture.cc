#include "daemon/store/capture.h"

#include <algorithm>
#include <map>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "base/status.h"
#include "daemon/store/block_file.h"
#include "daemon/store/membership.h"
#include "proto/roster.h"

namespace ndtrace {
namespace {

namespace fs = std::filesystem;

constexpr char kManifestName[] = "manifest";
constexpr char kPartPrefix[] = "part-";

absl::StatusOr<std::vector<fs::path>> ListFolder(const fs::path& folder) {
  std::vector<fs::path> paths;
  std::error_code error;
  for (fs::directory_iterator it(folder, error); !error && it != fs::directory_iterator(); it.increment(error)) {
    paths.push_back(it->path());
  }
  if (error) return absl::ErrnoToStatus(error.value(), absl::StrCat("cannot read the folder ", folder.string()));
  std::sort(paths.begin(), paths.end());
  return paths;
}

}  // namespace

std::string PartName(uint64_t part_id) { return absl::StrFormat("%s%016x", kPartPrefix, part_id); }

fs::path SegmentPath(const fs::path& part, uint64_t instance, uint32_t number) {
  return part / absl::StrFormat("%016x.%08d.seg", instance, number);
}

fs::path DigestPath(const fs::path& part, uint64_t instance) {
  return part / absl::StrFormat("%016x.digest", instance);
}

absl::Status WriteManifest(const fs::path& part, const pb::Manifest& manifest) {
  return ReplaceBlockFile(part / kManifestName,
                          [&](BlockWriter& writer) { return writer.Append(pb::BLOCK_MANIFEST, manifest); });
}

absl::StatusOr<pb::Manifest> ReadManifest(const fs::path& part) {
  NDT_ASSIGN_OR_RETURN(const BlockReader reader, BlockReader::Open(part / kManifestName));
  if (reader.blocks().empty() || reader.blocks()[0].type != pb::BLOCK_MANIFEST) {
    return absl::DataLossError(absl::StrCat(reader.path().string(), " is damaged"));
  }
  pb::Manifest manifest;
  NDT_RETURN_IF_ERROR(reader.Read(reader.blocks()[0], manifest));
  return manifest;
}

absl::StatusOr<std::vector<ProcessFiles>> ListProcesses(const fs::path& part) {
  NDT_ASSIGN_OR_RETURN(const std::vector<fs::path> paths, ListFolder(part));
  std::map<uint64_t, ProcessFiles> by_instance;
  for (const fs::path& path : paths) {
    const std::vector<std::string> fields = absl::StrSplit(path.filename().string(), '.');
    uint64_t instance = 0;
    uint32_t number = 0;
    if (fields[0].size() != 16 || !absl::SimpleHexAtoi(fields[0], &instance)) continue;
    if (fields.size() == 2 && fields[1] == "digest") {
      by_instance[instance].digest = path;
    } else if (fields.size() == 3 && fields[2] == "seg" && absl::SimpleAtoi(fields[1], &number)) {
      std::error_code error;
      const uint64_t bytes = fs::file_size(path, error);
      if (error) continue;  // A rolling recording has just removed it.
      ProcessFiles& files = by_instance[instance];
      files.segments.push_back(path);
      files.segment_bytes += bytes;
      files.next_segment = number + 1;
    }
  }
  std::vector<ProcessFiles> processes;
  for (auto& [instance, files] : by_instance) {
    files.instance = instance;
    processes.push_back(std::move(files));
  }
  return processes;
}

const pb::ProcessEntry& Part::Entry(uint64_t instance) const {
  for (const pb::ProcessEntry& entry : manifest.processes()) {
    if (entry.instance() == instance) return entry;
  }
  return pb::ProcessEntry::default_instance();
}

absl::StatusOr<Capture> OpenCapture(const fs::path& folder) {
  std::error_code error;
  if (fs::is_regular_file(folder, error)) {
    return absl::InvalidArgumentError(absl::StrCat(
        folder.string(), " is a file, and a capture is a folder; `ndtrace-cli import` converts other tools' traces"));
  }
  NDT_ASSIGN_OR_RETURN(std::vector<fs::path> folders, ListFolder(folder));
  std::erase_if(folders, [&](const fs::path& path) {
    return !fs::is_directory(path, error) ||
           !(path.filename().string().starts_with(kPartPrefix) || fs::exists(path / kManifestName, error));
  });
  if (folders.empty() && fs::exists(folder / kManifestName, error)) folders.push_back(folder);
  if (folders.empty() && fs::exists(folder / kSnapshotName, error)) {
    return absl::NotFoundError(
        absl::StrCat(folder.string(), " holds a job's last ledgers but no recording; read them with `ndtrace-cli hang ",
                     folder.string(), "`"));
  }
  if (folders.empty()) {
    return absl::NotFoundError(absl::StrCat(
        folder.string(), " holds no capture; make one with `ndtrace-cli run`, `stop`, `fetch` or `import`"));
  }

  Capture capture;
  uint64_t roster_recording = 0;
  for (const fs::path& path : folders) {
    Part& part = capture.parts.emplace_back();
    part.folder = path;
    NDT_ASSIGN_OR_RETURN(part.processes, ListProcesses(path));
    absl::StatusOr<pb::Manifest> manifest = ReadManifest(path);
    if (absl::IsUnimplemented(manifest.status())) return manifest.status();
    if (manifest.ok()) {
      part.manifest = *std::move(manifest);
      if (capture.roster.entries().empty()) roster_recording = part.manifest.recording();
      if (part.manifest.recording() == roster_recording) AddToRoster(part.manifest.roster(), capture.roster);
      if (part.manifest.has_roster()) pb::Roster().Swap(part.manifest.mutable_roster());
    } else {
      part.manifest.set_host(path.filename().string());
      capture.warnings.push_back(absl::StrCat(manifest.status().message(), "; that part's host and clock are unknown"));
    }
  }
  DropCopies(capture);
  KeepLatestRun(capture);
  NameMissingHosts(capture);
  std::stable_sort(capture.parts.begin(), capture.parts.end(),
                   [](const Part& a, const Part& b) { return a.manifest.host() < b.manifest.host(); });
  return capture;
}

}  // namespace ndtrace
