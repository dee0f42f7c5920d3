#pragma once

#include "base/unix_socket.h"
#include "daemon/node/health/readings.h"
#include "daemon/node/worker.h"
#include "daemon/rpc/metrics_server.h"
#include "daemon/rpc/server.h"

namespace ndtrace {

struct DaemonFlags {
  std::string runtime_dir = kDefaultRuntimeDir;
  std::string state_dir = "/var/lib/ndtrace";
  NodeOptions node;
  HealthSources health;
  ServerOptions server;
  uint64_t digest_memory_mib = kDefaultWorkerMemoryMib;
  std::optional<HostPort> metrics = HostPort{"127.0.0.1", kDefaultMetricsPort};
};

// Reads ndtraced's command line, variables and file of options. After --help, --version or a usage error, which it
// prints, it returns the exit code.
std::optional<int> ParseFlags(int argc, char** argv, DaemonFlags& flags);

}  // namespace ndtrace
