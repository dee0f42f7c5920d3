#pragma once

#include <sys/socket.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "base/fd.h"

namespace ndtrace {

// The wall clock, read between two reads of the monotonic clock.
struct ClockReading {
  int64_t before_ns;
  int64_t wall_ns;
  int64_t after_ns;
};

ClockReading ReadClocks();

// The kernel stamps packets with the wall clock. These give the earliest and the latest monotonic time of a stamp that
// was taken between two readings. Both stay true if the wall clock was stepped in between, or there is no stamp.
int64_t EarliestTime(std::optional<int64_t> stamp_ns, const ClockReading& first, const ClockReading& second);
int64_t LatestTime(std::optional<int64_t> stamp_ns, const ClockReading& first, const ClockReading& second);

struct SocketAddress {
  sockaddr_storage storage{};
  socklen_t size = sizeof(storage);
};

// A UDP socket that tells when its packets passed the network driver, so that waiting for a CPU does not count as
// delay. It never blocks. For one thread, but for Resolve() and port().
class StampedSocket {
 public:
  struct Packet {
    std::string bytes;
    SocketAddress from;
    int64_t arrived_by_ns;
  };

  // Port 0 takes any that is free.
  static absl::StatusOr<StampedSocket> Bind(const std::string& host, int port);

  // Takes only numeric addresses.
  absl::StatusOr<SocketAddress> Resolve(const std::string& host, int port) const;
  // A time before which the packet had not left. One that cannot be sent is as good as lost on the way.
  int64_t Send(std::string_view bytes, const SocketAddress& to);
  // Nothing if no packet is waiting.
  std::optional<Packet> Receive();

  int fd() const { return fd_.get(); }
  int port() const;

 private:
  StampedSocket(Fd fd, int family, ClockReading now) : fd_(std::move(fd)), family_(family), last_empty_(now) {}

  Fd fd_;
  int family_;
  ClockReading last_empty_;  // No waiting packet was there at this time.
};

}  // namespace ndtrace
