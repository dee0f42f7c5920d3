#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/clock.h"
#include "base/host_list.h"
#include "daemon/cluster/addresses.h"

namespace ndtrace {

inline constexpr uint16_t kDefaultPeerPort = 7437;
inline constexpr size_t kMostRelayHosts = 256;
// Every node's certificate bears this name, whatever its address.
inline constexpr char kPeerCertificateName[] = "ndtrace-peer";

// All three are in PEM.
struct Certificates {
  std::string authority;
  std::string certificate;
  std::string key;
};

// Which other daemons this one talks to, and how. By default it talks to none.
struct PeerOptions {
  std::optional<HostPort> listen;  // A numeric address, with its port.
  // The cluster: where a job is looked for, and, with `subnets`, all that may be contacted.
  std::vector<std::string> hosts;
  std::vector<Subnet> subnets;
  std::optional<Certificates> certificates;
  bool plain_text = false;  // Allows hosts beyond loopback without certificates.
  bool admins = false;      // Another host's administrators are administrators here.
  int64_t timeout_ns = 3 * kSecond;
  // A call to over twice this many hosts goes through relays, each of which serves this many, itself included.
  size_t relay_hosts = 64;
  std::optional<int64_t> lead_ns;  // How far ahead a start or stop is set, if not by the default.

  bool needs_relays(size_t hosts_called) const { return hosts_called > 2 * relay_hosts; }
  // The port of hosts that are named without one.
  uint16_t port() const { return listen ? listen->port : kDefaultPeerPort; }
};

}  // namespace ndtrace
