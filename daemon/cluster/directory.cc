#include "daemon/cluster/directory.h"

#include <algorithm>
#include <map>
#include <set>

#include "absl/strings/str_cat.h"

namespace ndtrace {
namespace {

// The ports at which the configuration names each host or address.
using PortsByHost = std::map<std::string, std::set<uint16_t>>;

// The port to use, or 0 if `wanted` is not allowed there.
uint16_t AllowedPort(const PortsByHost& allowed, const std::string& host, uint16_t wanted, uint16_t usual) {
  const auto found = allowed.find(host);
  if (found == allowed.end()) return 0;
  if (wanted != 0) return found->second.contains(wanted) ? wanted : 0;
  return found->second.contains(usual) ? usual : *found->second.begin();
}

absl::Status NotAllowed() {
  return absl::PermissionDeniedError("not contacted, as this daemon's --peers and --peer-subnets do not allow it");
}

}  // namespace

std::vector<std::vector<PeerTarget>> FindTargets(const std::vector<std::string>& names, const PeerOptions& options,
                                                 const NameResolver& resolve) {
  PortsByHost allowed;
  for (const std::string& text : options.hosts) {
    if (const absl::StatusOr<HostPort> host = ParseHostPort(text); host.ok()) {
      allowed[host->host].insert(host->port != 0 ? host->port : options.port());
    }
  }
  std::vector<absl::StatusOr<HostPort>> parsed;
  std::set<std::string> wanted;
  bool any_unlisted = false;
  for (const std::string& name : names) {
    absl::StatusOr<HostPort>& host = parsed.emplace_back(ParseHostPort(name));
    if (host.ok() && allowed.empty() && options.subnets.empty()) host = NotAllowed();
    if (!host.ok()) continue;
    wanted.insert(host->host);
    any_unlisted |= AllowedPort(allowed, host->host, host->port, options.port()) == 0;
  }
  // A host may be configured under another name, or as one address of a name that has many.
  for (const auto& [host, ports] : any_unlisted ? allowed : PortsByHost()) wanted.insert(host);
  std::map<std::string, Addresses> addresses;
  auto next = wanted.begin();
  for (Addresses& each : resolve({wanted.begin(), wanted.end()}, options.timeout_ns))
    addresses[*next++] = std::move(each);
  for (const auto& [host, ports] : PortsByHost(allowed)) {
    for (const std::string& ip : addresses[host].value_or(std::vector<std::string>())) {
      allowed[ip].insert(ports.begin(), ports.end());
    }
  }

  std::vector<std::vector<PeerTarget>> targets(names.size());
  for (size_t i = 0; i < names.size(); ++i) {
    const Addresses ips = parsed[i].ok() ? addresses[parsed[i]->host] : parsed[i].status();
    if (!ips.ok() || ips->empty()) {
      const absl::Status status = ips.ok() ? absl::NotFoundError("its name has no address") : ips.status();
      targets[i].push_back({.name = names[i], .address = names[i], .status = status});
      continue;
    }
    const HostPort& host = *parsed[i];
    for (const std::string& ip : *ips) {
      const auto holds = [&](const Subnet& subnet) { return subnet.Contains(ip); };
      uint16_t port = AllowedPort(allowed, host.host, host.port, options.port());
      if (port == 0) port = AllowedPort(allowed, ip, host.port, options.port());
      if (port == 0 && (host.port == 0 || host.port == options.port()) && std::ranges::any_of(options.subnets, holds)) {
        port = options.port();
      }
      PeerTarget& target = targets[i].emplace_back();
      target.name = ips->size() == 1 ? names[i] : absl::StrCat(names[i], " (", ip, ")");
      target.address = HostPort{ips->size() == 1 ? host.host : ip, port != 0 ? port : host.port}.ToString();
      if (port == 0) {
        target.status = NotAllowed();
      } else if (!options.certificates && !options.plain_text && !IsLoopback(ip)) {
        target.status = absl::PermissionDeniedError(
            "not contacted, as this daemon has neither --certificates nor --peer-plain-text");
      } else {
        target.endpoint = {ip, port};
      }
    }
  }
  return targets;
}

}  // namespace ndtrace
