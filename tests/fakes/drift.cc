// Preloaded, it makes a process's clocks and its packets' stamps run fast or slow, which a time namespace cannot.
//
// FAKE_DRIFT="PPM MONOTONIC_NS WALL_NS" gives the rate, and what each clock reads when the drift begins.
#include <dlfcn.h>
#include <sys/socket.h>

#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <ctime>

namespace {

void AddDrift(clockid_t clock, timespec& time) {
  constexpr int64_t kSecond = 1'000'000'000;
  struct Drift {
    double ppm = 0;
    int64_t monotonic_ns = 0;
    int64_t wall_ns = 0;
  };
  static const Drift drift = [] {
    char* text = std::getenv("FAKE_DRIFT");
    if (text == nullptr) return Drift{};
    return Drift{std::strtod(text, &text), std::strtoll(text, &text, 10), std::strtoll(text, &text, 10)};
  }();
  int64_t ns = time.tv_sec * kSecond + time.tv_nsec;
  const int64_t elapsed_ns = ns - (clock == CLOCK_MONOTONIC ? drift.monotonic_ns : drift.wall_ns);
  ns += std::llround(static_cast<double>(elapsed_ns) * drift.ppm * 1e-6);
  time = {ns / kSecond, ns % kSecond};
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): glibc's names are reserved ones.
extern "C" int clock_gettime(clockid_t clock, timespec* time) {
  static const auto real = reinterpret_cast<decltype(&clock_gettime)>(dlsym(RTLD_NEXT, "clock_gettime"));
  const int result = real(clock, time);
  if (result == 0 && (clock == CLOCK_MONOTONIC || clock == CLOCK_REALTIME)) AddDrift(clock, *time);
  return result;
}

extern "C" ssize_t recvmsg(int fd, msghdr* message, int flags) {
  static const auto real = reinterpret_cast<decltype(&recvmsg)>(dlsym(RTLD_NEXT, "recvmsg"));
  const ssize_t size = real(fd, message, flags);
  if (size < 0) return size;
  for (cmsghdr* each = CMSG_FIRSTHDR(message); each != nullptr; each = CMSG_NXTHDR(message, each)) {
    if (each->cmsg_level != SOL_SOCKET || each->cmsg_type != SCM_TIMESTAMPING) continue;
    auto* stamp = reinterpret_cast<timespec*>(CMSG_DATA(each));
    if (stamp->tv_sec != 0) AddDrift(CLOCK_REALTIME, *stamp);
  }
  return size;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
