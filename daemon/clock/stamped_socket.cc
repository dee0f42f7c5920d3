#include "daemon/clock/stamped_socket.h"

#include <linux/net_tstamp.h>
#include <netdb.h>
#include <netinet/in.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "base/clock.h"
#include "base/status.h"

namespace ndtrace {
namespace {

struct Datagram {
  std::string bytes;
  SocketAddress from;
  std::optional<int64_t> stamp_ns;
};

std::optional<Datagram> ReadDatagram(int fd, int flags) {
  // A sent packet comes back on the error queue with all its headers.
  Datagram datagram{std::string(512, '\0')};
  alignas(cmsghdr) std::array<char, 512> control{};
  iovec buffer{datagram.bytes.data(), datagram.bytes.size()};
  msghdr message{&datagram.from.storage, datagram.from.size, &buffer, 1, control.data(), control.size(), 0};
  const ssize_t size = recvmsg(fd, &message, flags);
  if (size < 0) return std::nullopt;
  datagram.bytes.resize(size);
  datagram.from.size = message.msg_namelen;
  for (cmsghdr* each = CMSG_FIRSTHDR(&message); each != nullptr; each = CMSG_NXTHDR(&message, each)) {
    if (each->cmsg_level != SOL_SOCKET || each->cmsg_type != SCM_TIMESTAMPING) continue;
    timespec stamp{};
    std::memcpy(&stamp, CMSG_DATA(each), sizeof(stamp));
    if (stamp.tv_sec != 0) datagram.stamp_ns = stamp.tv_sec * kSecond + stamp.tv_nsec;
  }
  return datagram;
}

absl::StatusOr<SocketAddress> LookUp(const std::string& host, int port, int family, int flags) {
  const addrinfo hints{.ai_flags = flags | AI_NUMERICSERV, .ai_family = family, .ai_socktype = SOCK_DGRAM};
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(host.c_str(), absl::StrCat(port).c_str(), &hints, &found); error != 0) {
    return absl::InvalidArgumentError(absl::StrCat("cannot use the address ", host, ": ", gai_strerror(error)));
  }
  SocketAddress address{.size = found->ai_addrlen};
  std::memcpy(&address.storage, found->ai_addr, found->ai_addrlen);
  freeaddrinfo(found);
  return address;
}

}  // namespace

ClockReading ReadClocks() {
  const auto read = [] {
    const int64_t before_ns = MonotonicNs();
    timespec wall{};
    clock_gettime(CLOCK_REALTIME, &wall);
    return ClockReading{before_ns, wall.tv_sec * kSecond + wall.tv_nsec, MonotonicNs()};
  };
  // The first read after a sleep is slow.
  return std::min({read(), read(), read()}, [](const ClockReading& a, const ClockReading& b) {
    return a.after_ns - a.before_ns < b.after_ns - b.before_ns;
  });
}

int64_t EarliestTime(std::optional<int64_t> stamp_ns, const ClockReading& first, const ClockReading& second) {
  if (!stamp_ns) return first.before_ns;
  const int64_t time_ns = *stamp_ns + std::min(first.before_ns - first.wall_ns, second.before_ns - second.wall_ns);
  return time_ns > second.after_ns ? first.before_ns : std::max(time_ns, first.before_ns);
}

int64_t LatestTime(std::optional<int64_t> stamp_ns, const ClockReading& first, const ClockReading& second) {
  if (!stamp_ns) return second.after_ns;
  const int64_t time_ns = *stamp_ns + std::max(first.after_ns - first.wall_ns, second.after_ns - second.wall_ns);
  return time_ns < first.before_ns ? second.after_ns : std::min(time_ns, second.after_ns);
}

absl::StatusOr<StampedSocket> StampedSocket::Bind(const std::string& host, int port) {
  NDT_ASSIGN_OR_RETURN(const SocketAddress address, LookUp(host, port, AF_UNSPEC, AI_PASSIVE));
  const int family = address.storage.ss_family;
  const ClockReading now = ReadClocks();
  Fd fd(socket(family, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  const int off = 0;
  if (family == AF_INET6) setsockopt(fd.get(), IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof(off));
  if (!fd.valid() || bind(fd.get(), reinterpret_cast<const sockaddr*>(&address.storage), address.size) != 0) {
    return absl::ErrnoToStatus(errno, absl::StrCat("cannot open UDP port ", port, " on ", host));
  }
  // Where the kernel refuses, times are read around the system calls, and bounds are wider.
  const int stamps = SOF_TIMESTAMPING_TX_SOFTWARE | SOF_TIMESTAMPING_RX_SOFTWARE | SOF_TIMESTAMPING_SOFTWARE;
  setsockopt(fd.get(), SOL_SOCKET, SO_TIMESTAMPING, &stamps, sizeof(stamps));
  return StampedSocket(std::move(fd), family, now);
}

absl::StatusOr<SocketAddress> StampedSocket::Resolve(const std::string& host, int port) const {
  return LookUp(host, port, family_, AI_NUMERICHOST | AI_V4MAPPED);
}

int StampedSocket::port() const {
  sockaddr_in6 address{};  // Both families keep the port in the same place.
  socklen_t size = sizeof(address);
  getsockname(fd(), reinterpret_cast<sockaddr*>(&address), &size);
  return ntohs(address.sin6_port);
}

int64_t StampedSocket::Send(std::string_view bytes, const SocketAddress& to) {
  const ClockReading before = ReadClocks();
  sendto(fd(), bytes.data(), bytes.size(), 0, reinterpret_cast<const sockaddr*>(&to.storage), to.size);
  // A packet that has to queue gets its stamp too late for this. It would not have been the fastest.
  std::optional<int64_t> stamp_ns;
  while (const std::optional<Datagram> sent = ReadDatagram(fd(), MSG_ERRQUEUE)) {
    if (!stamp_ns && sent->bytes.ends_with(bytes)) stamp_ns = sent->stamp_ns;
  }
  return EarliestTime(stamp_ns, before, ReadClocks());
}

std::optional<StampedSocket::Packet> StampedSocket::Receive() {
  const ClockReading before = ReadClocks();
  std::optional<Datagram> datagram = ReadDatagram(fd(), 0);
  if (datagram) {
    return Packet{std::move(datagram->bytes), datagram->from,
                  LatestTime(datagram->stamp_ns, last_empty_, ReadClocks())};
  }
  last_empty_ = before;
  // Late stamps would keep poll() from waiting.
  while (ReadDatagram(fd(), MSG_ERRQUEUE)) {
  }
  return std::nullopt;
}

}  // namespace ndtrace
