#pragma once

// Lists of hosts, as people and schedulers write them.

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace ndtrace {

inline constexpr size_t kMaxHosts = 16'384;

struct HostPort {
  std::string host;   // A name or a numeric address, in lower case.
  uint16_t port = 0;  // 0 if none is given.

  // "gpu01", "gpu01:7437", "[::1]:7437".
  std::string ToString() const;
};

// After a colon, a number below 1024 is MPI's count of slots and no port.
absl::StatusOr<HostPort> ParseHostPort(const std::string& text);

// Takes a list such as "gpu[01-04,07],login:7000", or the text of a host file. Gives each host once, in order, as
// HostPort::ToString() writes it.
absl::StatusOr<std::vector<std::string>> ParseHostList(const std::string& text);

// Takes the name of a host file, or a list.
absl::StatusOr<std::vector<std::string>> ReadHosts(const std::string& argument);

}  // namespace ndtrace
