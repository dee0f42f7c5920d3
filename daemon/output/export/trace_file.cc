#include "daemon/output/export/trace_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <random>

#include "absl/strings/str_cat.h"
#include "base/status.h"

namespace ndtrace {

TraceFile::~TraceFile() {
  if (named_) unlink(temporary_.c_str());
}

absl::Status TraceFile::Failure(int error) const {
  return absl::UnknownError(
      absl::StrCat("cannot write ", path_.string(), ": ", std::strerror(error), "; choose another place"));
}

absl::Status TraceFile::Open(const std::filesystem::path& path) {
  std::error_code error;
  path_ = std::filesystem::weakly_canonical(std::filesystem::absolute(path, error), error);
  if (error) path_ = path;
  struct stat old = {};
  const bool exists = stat(path_.c_str(), &old) == 0;
  if (!path_.has_filename() || (exists && !S_ISREG(old.st_mode))) {
    return absl::FailedPreconditionError(
        absl::StrCat("'", path.string(), "' is not a regular file; give the name of a file to write"));
  }
  if (exists ? access(path_.c_str(), W_OK) != 0 : errno != ENOENT) return Failure();

  const std::filesystem::path folder = path_.parent_path();
  temporary_ = folder / absl::StrCat(".ndtrace-", getpid(), "-", absl::Hex(std::random_device()()), ".tmp");
  // A file with no name vanishes even if the process is killed. Naming it takes /proc, and NFS has no such files.
  if (access("/proc/self/fd", F_OK) == 0) fd_ = Fd(open(folder.c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, 0666));
  if (!fd_.valid()) {
    fd_ = Fd(open(temporary_.c_str(), O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, 0666));
    named_ = fd_.valid();
  }
  if (!fd_.valid()) return Failure();
  if (exists) fchmod(fd_.get(), old.st_mode & 0777);
  return absl::OkStatus();
}

void TraceFile::Write(uint64_t offset, std::string_view bytes) {
  for (size_t done = 0; done < bytes.size() && !failed();) {
    const ssize_t count = pwrite(fd_.get(), bytes.data() + done, bytes.size() - done, offset + done);
    if (count < 0 && errno != EINTR) write_error_ = errno;
    done += std::max<ssize_t>(count, 0);
  }
}

absl::Status TraceFile::Commit() {
  NDT_RETURN_IF_ERROR(status());
  if (!named_) {
    if (linkat(AT_FDCWD, OpenedPath().c_str(), AT_FDCWD, temporary_.c_str(), AT_SYMLINK_FOLLOW) != 0) return Failure();
    named_ = true;
  }
  if (close(fd_.Release()) != 0 || rename(temporary_.c_str(), path_.c_str()) != 0) return Failure();
  named_ = false;
  return absl::OkStatus();
}

}  // namespace ndtrace
