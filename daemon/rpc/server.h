#pragma once

#include <sys/types.h>

#include <filesystem>
#include <memory>
#include <optional>

#include "absl/status/statusor.h"
#include "base/times.h"
#include "daemon/cluster/options.h"

namespace ndtrace {

struct Node;
class ProbeService;

struct ServerOptions {
  std::filesystem::path runtime_dir;  // The caller has locked it.
  std::optional<gid_t> admin_group;
  // These limit each uid's connections, and likewise its calls, since each call takes a thread.
  size_t max_agents = 1024;
  size_t max_clients = 32;
  PeerOptions peers;
  ProbeService* probes = nullptr;  // It must outlive the server.
};

// Serves a Node on the two Unix sockets and any peer port, and runs its background tasks, until destroyed.
class Server {
 public:
  // The node must outlive the server.
  static absl::StatusOr<std::unique_ptr<Server>> Start(Node& node, const ServerOptions& options);

  virtual ~Server() = default;

  // See BackgroundTasks::ticked_at.
  virtual HostTime ticked_at() const = 0;
};

}  // namespace ndtrace
