#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace ndtrace {

// A range of IP addresses.
class Subnet {
 public:
  // "10.1.0.0/16", "fd00::/8", or one address.
  static absl::StatusOr<Subnet> Parse(const std::string& text);

  bool Contains(const std::string& ip) const;

 private:
  std::array<uint8_t, 16> bytes_{};
  bool ipv6_ = false;
  int bits_ = 0;
};

bool IsLoopback(const std::string& ip);

// One name's numeric addresses: those of IPv4 if it has any, so that a host with both kinds counts once.
using Addresses = absl::StatusOr<std::vector<std::string>>;

// Looks the names up on a few threads, and returns within the time given whatever the resolver does.
std::vector<Addresses> ResolveNames(const std::vector<std::string>& names, int64_t timeout_ns);

}  // namespace ndtrace
