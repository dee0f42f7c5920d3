#pragma once

#include <functional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "daemon/cluster/options.h"

namespace ndtrace {

// One daemon that a name stands for.
struct PeerTarget {
  std::string name;     // How messages show it.
  std::string address;  // For other daemons: "host:port".
  HostPort endpoint;    // Numeric. Only this is ever connected to, so a name cannot change its meaning once checked.
  absl::Status status;  // Why it must not or cannot be contacted.
};

using NameResolver = std::function<std::vector<Addresses>(const std::vector<std::string>& names, int64_t timeout_ns)>;

// Returns one or more targets for each name, and refuses those that the configuration does not allow.
std::vector<std::vector<PeerTarget>> FindTargets(const std::vector<std::string>& names, const PeerOptions& options,
                                                 const NameResolver& resolve = ResolveNames);

}  // namespace ndtrace
