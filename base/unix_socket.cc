#include "base/unix_socket.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <cerrno>
#include <string>

#include "absl/strings/str_cat.h"

namespace ndtrace {
namespace {

absl::StatusOr<Fd> OpenUnix(const std::filesystem::path& path, int (*attach)(int, const sockaddr*, socklen_t)) {
  sockaddr_un address{.sun_family = AF_UNIX};
  std::string name = path.string();
  Fd folder;
  if (name.size() >= sizeof address.sun_path) {
    folder = Fd(open(path.parent_path().c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC));
    if (!folder.valid()) return absl::ErrnoToStatus(errno, path.string());
    name = absl::StrCat("/proc/self/fd/", folder.get(), "/", path.filename().string());
  }
  name.copy(address.sun_path, sizeof address.sun_path - 1);
  Fd fd(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!fd.valid() || attach(fd.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0) {
    return absl::ErrnoToStatus(errno, path.string());
  }
  return fd;
}

}  // namespace

absl::StatusOr<Fd> ConnectUnix(const std::filesystem::path& path) { return OpenUnix(path, connect); }

absl::StatusOr<Fd> ListenUnix(const std::filesystem::path& path) {
  absl::StatusOr<Fd> fd = OpenUnix(path, bind);
  if (fd.ok() && listen(fd->get(), SOMAXCONN) != 0) return absl::ErrnoToStatus(errno, path.string());
  return fd;
}

}  // namespace ndtrace
