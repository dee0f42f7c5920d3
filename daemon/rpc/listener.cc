#include "daemon/rpc/listener.h"

#include <sys/socket.h>
#include <sys/stat.h>

#include <cerrno>

#include "base/status.h"
#include "base/unix_socket.h"

namespace ndtrace {
namespace {

ino_t SocketInode(int fd) {
  struct stat file {};
  return fstat(fd, &file) == 0 && S_ISSOCK(file.st_mode) ? file.st_ino : 0;
}

}  // namespace

absl::StatusOr<PeerCredentials> ReadPeerCredentials(int socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0) {
    return absl::ErrnoToStatus(errno, "cannot tell who is calling");
  }
  // The first call only learns the size.
  size = 0;
  getsockopt(socket, SOL_SOCKET, SO_PEERGROUPS, nullptr, &size);
  std::vector<gid_t> groups(size / sizeof(gid_t));
  if (getsockopt(socket, SOL_SOCKET, SO_PEERGROUPS, groups.data(), &size) != 0) groups.clear();
  groups.push_back(peer.gid);
  return PeerCredentials{peer.uid, peer.pid, std::move(groups)};
}

absl::StatusOr<Listener> Listener::Create(const std::filesystem::path& path, size_t max_per_uid) {
  unlink(path.c_str());
  Listener listener;
  listener.max_per_uid_ = max_per_uid;
  NDT_ASSIGN_OR_RETURN(listener.fd_, ListenUnix(path));
  if (chmod(path.c_str(), 0666) != 0) return absl::ErrnoToStatus(errno, path.string());
  return listener;
}

absl::StatusOr<Fd> Listener::Accept() {
  Fd connection(accept4(fd_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
  if (!connection.valid()) {
    if (errno == EAGAIN || errno == ECONNABORTED || errno == EINTR) return Fd();
    return absl::ErrnoToStatus(errno, "cannot accept a connection");
  }
  NDT_ASSIGN_OR_RETURN(const PeerCredentials peer, ReadPeerCredentials(connection.get()));
  std::vector<Connection>& open = connections_[peer.uid];
  if (open.size() >= max_per_uid_) {
    std::erase_if(open, [](const Connection& each) { return SocketInode(each.fd) != each.inode; });
    if (open.size() >= max_per_uid_) return Fd();
  }
  open.push_back({connection.get(), SocketInode(connection.get())});
  return connection;
}

}  // namespace ndtrace
