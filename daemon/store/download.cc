#include "daemon/store/download.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/status.h"
#include "base/system.h"
#include "daemon/store/counters.h"

namespace ndtrace {
namespace {

constexpr size_t kMaxFolderLabel = 48;

absl::Status BrokenFetch() {
  return absl::DataLossError("the daemon's reply is incomplete or out of order; try again");
}

}  // namespace

absl::StatusOr<std::filesystem::path> MakeCaptureFolder(const std::string& label) {
  std::string safe = label.substr(0, kMaxFolderLabel);
  for (char& c : safe) {
    if (!absl::ascii_isalnum(c) && c != '-') c = '_';
  }
  const std::string stem =
      absl::StrCat("ndtrace-", safe, absl::FormatTime("-%Y%m%d-%H%M%S", absl::Now(), absl::LocalTimeZone()));
  for (int number = 1;; ++number) {
    std::string name = number == 1 ? stem : absl::StrCat(stem, "-", number);
    if (mkdir(name.c_str(), 0777) == 0) return name;
    if (errno != EEXIST) {
      return absl::ErrnoToStatus(errno, "cannot make a folder for the capture here; choose a place with -o");
    }
  }
}

bool IsSnapshot(const Capture& capture) {
  const auto rolling = [](const std::string& note) { return note.starts_with(kRollingNote); };
  return std::ranges::any_of(capture.parts, [&](const Part& part) {
    return part.manifest.end_ns() == 0 && std::ranges::any_of(part.manifest.notes(), rolling);
  });
}

absl::StatusOr<std::optional<SavedRecording>> RecordingIn(const std::filesystem::path& folder) {
  std::error_code error;
  if (!std::filesystem::exists(folder, error)) return std::nullopt;
  if (!std::filesystem::is_directory(folder, error)) {
    return absl::FailedPreconditionError(absl::StrCat(folder.string(), " is a file; give -o a folder"));
  }
  const absl::StatusOr<Capture> capture = OpenCapture(folder);
  if (absl::IsNotFound(capture.status())) return std::nullopt;
  if (!capture.ok()) return capture.status();
  const uint64_t recording = capture->parts.front().manifest.recording();
  for (const Part& part : capture->parts) {
    if (part.manifest.recording() != recording || part.manifest.has_launch() || part.folder == folder)
      return SavedRecording();
  }
  return SavedRecording{recording, !capture->missing_hosts.empty(), IsSnapshot(*capture)};
}

Download::Transfer::~Transfer() {
  if (!temporary.empty()) unlink(temporary.c_str());
}

absl::Status Download::Add(const pb::FetchChunk& chunk) {
  if (chunk.has_end() && !chunk.end().problem().empty()) {
    failed_[chunk.end().problem()].push_back(chunk.end().host());
    transfers_.erase(chunk.source());
    return absl::OkStatus();
  }
  Transfer& transfer = transfers_[chunk.source()];
  if (chunk.has_data()) return Write(transfer, chunk.data());
  if (!transfer.temporary.empty() || chunk.has_part() != transfer.part.empty()) return BrokenFetch();
  if (chunk.has_part()) return BeginPart(transfer, chunk.part());
  if (chunk.has_file()) return BeginFile(transfer, chunk.file());
  if (!chunk.has_end()) return absl::OkStatus();
  NDT_RETURN_IF_ERROR(WriteManifest(transfer.part, transfer.manifest));
  transfers_.erase(chunk.source());
  return absl::OkStatus();
}

absl::Status Download::Finish() const { return transfers_.empty() && begun_ > 0 ? absl::OkStatus() : BrokenFetch(); }

absl::Status Download::BeginPart(Transfer& transfer, const pb::PartHead& head) {
  const pb::Manifest& manifest = transfer.manifest = head.manifest();
  if (folder_.empty()) {
    NDT_ASSIGN_OR_RETURN(folder_, MakeCaptureFolder(manifest.job()));
  }
  if (begun_++ == 0) {
    NDT_ASSIGN_OR_RETURN(const std::optional<SavedRecording> saved, RecordingIn(folder_));
    if (saved && saved->id != manifest.recording()) {
      return absl::AlreadyExistsError(
          absl::StrCat(folder_.string(), " already holds a different capture; choose another folder with -o"));
    }
    if (saved && saved->snapshot) {
      return absl::AlreadyExistsError(absl::StrCat(
          folder_.string(), " holds an earlier snapshot, which this would replace; choose another folder with -o"));
    }
  }
  transfer.part = folder_ / PartName(manifest.part());
  NDT_RETURN_IF_ERROR(MakeFolders(transfer.part));
  if (!head.digest_problem().empty()) undigested_[transfer.part] = head.digest_problem();
  // An earlier manifest stays until the files that go with the new one are there.
  if (ReadManifest(transfer.part).ok()) return absl::OkStatus();
  pb::Manifest first = manifest;
  first.set_partial(true);
  absl::Status status = WriteManifest(transfer.part, first);
  if (!status.ok()) rmdir(transfer.part.c_str());  // An empty part would pass for a damaged capture next time.
  return status;
}

absl::Status Download::BeginFile(Transfer& transfer, const pb::FileHead& head) {
  transfer.target = head.has_segment() ? SegmentPath(transfer.part, head.instance(), head.segment())
                                       : DigestPath(transfer.part, head.instance());
  if (head.counters()) transfer.target = CountersPath(transfer.part);
  transfer.temporary = absl::StrCat(transfer.target.string(), ".", getpid(), ".tmp");
  transfer.left = head.bytes();
  transfer.file.open(transfer.temporary, std::ios::binary);
  return Write(transfer, "");
}

absl::Status Download::Write(Transfer& transfer, const std::string& data) {
  if (transfer.temporary.empty() || data.size() > transfer.left) return BrokenFetch();
  transfer.file << data;
  transfer.left -= data.size();
  if (transfer.file && transfer.left == 0) transfer.file.close();
  if (!transfer.file || (transfer.left == 0 && rename(transfer.temporary.c_str(), transfer.target.c_str()) != 0)) {
    return absl::UnknownError(absl::ErrnoToStatus(errno, "cannot write " + transfer.target.string()).message());
  }
  if (transfer.left == 0) transfer.temporary.clear();
  received_ += data.size();
  return absl::OkStatus();
}

}  // namespace ndtrace
