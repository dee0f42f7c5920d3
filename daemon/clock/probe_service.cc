#include "daemon/clock/probe_service.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <sys/random.h>

#include <array>
#include <cerrno>
#include <random>

#include "base/clock.h"
#include "base/status.h"

namespace ndtrace {
namespace {

constexpr int64_t kProbeIntervalNs = 100 * kMillisecond;
// A flood must not keep the thread from probing or stopping.
constexpr int kMostPacketsAtOnce = 256;

}  // namespace

absl::StatusOr<std::unique_ptr<ProbeService>> ProbeService::Start(const std::string& host, int port,
                                                                  const std::string& clock_id) {
  NDT_ASSIGN_OR_RETURN(StampedSocket socket, StampedSocket::Bind(host, port));
  std::string key(32, '\0');
  Fd wake(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  if (!wake.valid() || getentropy(key.data(), key.size()) != 0) {
    return absl::ErrnoToStatus(errno, "cannot prepare clock probes");
  }
  pb::ClockReference reference;
  reference.set_clock_id(clock_id);
  reference.set_port(socket.port());
  reference.set_key(key);
  if (host.find_first_not_of("0.:") != std::string::npos) reference.set_address(host);
  return std::unique_ptr<ProbeService>(new ProbeService(std::move(socket), std::move(wake), std::move(reference)));
}

ProbeService::ProbeService(StampedSocket socket, Fd wake, pb::ClockReference reference)
    : socket_(std::move(socket)),
      wake_(std::move(wake)),
      reference_(std::move(reference)),
      thread_([this] { Run(); }) {}

ProbeService::~ProbeService() {
  {
    const absl::MutexLock lock(&mutex_);
    stopping_ = true;
  }
  eventfd_write(wake_.get(), 1);
  thread_.join();
}

absl::Status ProbeService::Follow(const pb::ClockReference& reference, Follower follower) {
  if (reference.port() == 0 || reference.port() > UINT16_MAX) {
    return absl::FailedPreconditionError("the coordinating daemon has no UDP port open");
  }
  NDT_ASSIGN_OR_RETURN(const SocketAddress address, socket_.Resolve(reference.address(), reference.port()));
  std::random_device source;
  const absl::MutexLock lock(&mutex_);
  added_.push_back(
      {address, Prober(reference.key(), std::uniform_int_distribution<uint64_t>()(source)), std::move(follower)});
  eventfd_write(wake_.get(), 1);
  return absl::OkStatus();
}

void ProbeService::Run() {
  // Hosts begin together, and would otherwise queue behind each other at the reference for good.
  std::minstd_rand random(std::random_device{}());
  std::uniform_int_distribution<int64_t> interval_ns(kProbeIntervalNs / 2, kProbeIntervalNs * 3 / 2);
  for (int64_t due_ns = 0;;) {
    eventfd_t wakes = 0;
    eventfd_read(wake_.get(), &wakes);
    {
      const absl::MutexLock lock(&mutex_);
      if (stopping_) return;
      targets_.splice(targets_.end(), added_);
    }
    TakePackets();
    if (!targets_.empty() && MonotonicNs() >= due_ns) {
      due_ns = MonotonicNs() + interval_ns(random);
      targets_.remove_if([](const Target& target) { return !target.follower.wanted(); });
      for (Target& target : targets_) {
        const auto send = [&](std::string_view bytes) { return socket_.Send(bytes, target.address); };
        // The first query finds the caches on its way cold and its answer finds them warm, which biases the offset.
        target.prober.Ask(send);
        target.prober.Ask(send);
      }
    }
    std::array<pollfd, 2> sources{{{socket_.fd(), POLLIN, 0}, {wake_.get(), POLLIN, 0}}};
    const int64_t wait_ms = std::max<int64_t>(0, due_ns - MonotonicNs()) / kMillisecond + 1;
    poll(sources.data(), sources.size(), targets_.empty() ? -1 : wait_ms);
  }
}

void ProbeService::TakePackets() {
  for (int count = 0; count < kMostPacketsAtOnce; ++count) {
    const std::optional<StampedSocket::Packet> packet = socket_.Receive();
    if (!packet) return;
    const auto reply = [&, from = packet->from](std::string_view bytes) { return socket_.Send(bytes, from); };
    if (AnswerProbe(reference_.key(), packet->bytes, packet->arrived_by_ns, reply)) continue;
    for (Target& target : targets_) {
      if (const auto exchange = target.prober.Take(packet->bytes, packet->arrived_by_ns))
        target.follower.take(*exchange);
    }
  }
}

}  // namespace ndtrace
