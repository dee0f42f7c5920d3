#pragma once

#include <sys/types.h>

#include <filesystem>
#include <memory>
#include <optional>

#include "absl/status/statusor.h"
#include "daemon/peer/options.h"

namespace ndtrace {

class Host;
class ProbeService;

struct ServerOptions {
  std::filesystem::path runtime_dir;  // The caller has claimed it.
  std::optional<gid_t> admin_group;
  // For each uid, of connections and of calls alike: each call takes a thread.
  size_t max_agents = 1024;
  size_t max_clients = 32;
  PeerOptions peers;
  ProbeService* probes = nullptr;  // It must outlive the server.
};

// Serves a Host on the two Unix sockets and any peer port, and keeps it ticking, until destroyed.
class Server {
 public:
  // The host must outlive the server.
  static absl::StatusOr<std::unique_ptr<Server>> Start(Host& host, const ServerOptions& options);

  virtual ~Server() = default;

  // When the host last finished a tick, by MonotonicNs.
  virtual int64_t ticked_ns() const = 0;
};

}  // namespace ndtrace
