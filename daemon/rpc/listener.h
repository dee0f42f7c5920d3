#pragma once

#include <sys/types.h>

#include <filesystem>
#include <map>
#include <vector>

#include "absl/status/statusor.h"
#include "base/fd.h"

namespace ndtrace {

// Who is at the other end of a Unix socket, as the kernel noted when they connected.
struct PeerCredentials {
  uid_t uid = 0;
  pid_t pid = 0;
  std::vector<gid_t> groups;
};

absl::StatusOr<PeerCredentials> ReadPeerCredentials(int socket);

// A Unix socket that every user may connect to, a bounded number of times. Not thread-safe.
class Listener {
 public:
  // Replaces whatever is at `path`: the caller has locked the folder.
  static absl::StatusOr<Listener> Create(const std::filesystem::path& path, size_t max_per_uid);

  int fd() const { return fd_.get(); }

  // The next connection. It is invalid if there is none, or if its user has too many. Whoever gets it may close it at
  // any time without telling the listener.
  absl::StatusOr<Fd> Accept();

 private:
  struct Connection {
    int fd;
    ino_t inode;
  };

  Fd fd_;
  size_t max_per_uid_ = 0;
  std::map<uid_t, std::vector<Connection>> connections_;
};

}  // namespace ndtrace
