#include "cli/download.h"

#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/status.h"
#include "base/text.h"
#include "daemon/server/system.h"
#include "daemon/store/capture.h"

namespace ndtrace {
namespace {

constexpr size_t kMaxFolderLabel = 48;
constexpr uint64_t kProgressFromBytes = uint64_t{16} << 20;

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
    const std::string name = number == 1 ? stem : absl::StrCat(stem, "-", number);
    if (mkdir(name.c_str(), 0777) == 0) return name;
    if (errno != EEXIST) {
      return absl::ErrnoToStatus(errno, "cannot make a folder for the capture here; choose a place with -o");
    }
  }
}

absl::StatusOr<std::optional<uint64_t>> RecordingIn(const std::filesystem::path& folder) {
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
    if (part.manifest.recording() != recording || part.folder == folder) return uint64_t{0};
  }
  return recording;
}

Download::~Download() {
  if (!temporary_.empty()) unlink(temporary_.c_str());
  if (progress_shown_) std::fputs("\r\033[K", stderr);
}

absl::Status Download::Take(const pb::FetchChunk& chunk) {
  if (chunk.has_data()) return Write(chunk.data());
  if (!temporary_.empty()) return BrokenFetch();
  if (chunk.has_part()) return BeginPart(chunk.part());
  return chunk.has_file() ? BeginFile(chunk.file()) : absl::OkStatus();
}

absl::Status Download::Finish() {
  if (std::exchange(progress_shown_, false)) std::fputs("\r\033[K", stderr);
  return temporary_.empty() && !part_.empty() ? absl::OkStatus() : BrokenFetch();
}

absl::Status Download::BeginPart(const pb::PartHead& head) {
  const pb::Manifest& manifest = head.manifest();
  if (folder_.empty()) {
    NDT_ASSIGN_OR_RETURN(folder_, MakeCaptureFolder(manifest.job()));
  }
  if (part_.empty()) {
    NDT_ASSIGN_OR_RETURN(const std::optional<uint64_t> held, RecordingIn(folder_));
    if (held && *held != manifest.recording()) {
      return absl::AlreadyExistsError(
          absl::StrCat(folder_.string(), " already holds a different capture; choose another folder with -o"));
    }
  }
  part_ = folder_ / PartName(manifest.part());
  NDT_RETURN_IF_ERROR(MakeFolders(part_));
  if (!head.digest_problem().empty()) undigested_[part_] = head.digest_problem();
  absl::Status status = WriteManifest(part_, manifest);
  if (!status.ok()) rmdir(part_.c_str());  // An empty part would pass for a damaged capture next time.
  return status;
}

absl::Status Download::BeginFile(const pb::FileHead& head) {
  if (part_.empty()) return BrokenFetch();
  target_ =
      head.has_segment() ? SegmentPath(part_, head.instance(), head.segment()) : DigestPath(part_, head.instance());
  temporary_ = absl::StrCat(target_.string(), ".", getpid(), ".tmp");
  left_ = head.bytes();
  file_.open(temporary_, std::ios::binary);
  return Write("");
}

absl::Status Download::Write(const std::string& data) {
  if (temporary_.empty() || data.size() > left_) return BrokenFetch();
  file_ << data;
  left_ -= data.size();
  if (file_ && left_ == 0) file_.close();
  if (!file_ || (left_ == 0 && rename(temporary_.c_str(), target_.c_str()) != 0)) {
    return absl::UnknownError(absl::ErrnoToStatus(errno, "cannot write " + target_.string()).message());
  }
  if (left_ == 0) temporary_.clear();
  received_ += data.size();
  if (received_ >= kProgressFromBytes && isatty(STDERR_FILENO) != 0) {
    std::fprintf(stderr, "\r\033[KFetched %s", FormatBytes(received_).c_str());
    progress_shown_ = true;
  }
  return absl::OkStatus();
}

}  // namespace ndtrace
