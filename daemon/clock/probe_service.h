#pragma once

#include <functional>
#include <list>
#include <memory>
#include <string>
#include <thread>

#include "absl/synchronization/mutex.h"
#include "daemon/clock/probe_protocol.h"
#include "daemon/clock/stamped_socket.h"

namespace ndtrace {

// Answers other daemons' clock probes, and sends this one's, on a thread of its own. Thread-safe.
class ProbeService {
 public:
  // Both are called on the service's thread.
  struct Follower {
    std::function<bool()> wanted;  // Asked before each probe. The first false ends the probing.
    std::function<void(const pb::ClockExchange&)> take;
  };

  static absl::StatusOr<std::unique_ptr<ProbeService>> Start(const std::string& host, int port,
                                                             const std::string& clock_id);
  ~ProbeService();

  // What another daemon needs to probe this one. It holds a secret.
  const pb::ClockReference& reference() const { return reference_; }

  absl::Status Follow(const pb::ClockReference& reference, Follower follower);

 private:
  struct Target {
    SocketAddress address;
    Prober prober;
    Follower follower;
  };

  ProbeService(StampedSocket socket, Fd wake, pb::ClockReference reference);
  void Run();
  void TakePackets();

  StampedSocket socket_;
  const Fd wake_;
  const pb::ClockReference reference_;
  std::list<Target> targets_;  // The thread's own.
  absl::Mutex mutex_;
  std::list<Target> added_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

}  // namespace ndtrace
