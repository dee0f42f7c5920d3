#pragma once

#include <deque>
#include <functional>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "proto/counters.pb.h"

namespace ndtrace {

// Passes the host's hardware events on as they occur, and keeps the latest. Thread-safe.
//
// The kinds are xid, gpu_lost, memory_errors, throttling, pcie_link, nvlink_errors, port_down, port_errors and
// slow_port.
class HardwareEvents {
 public:
  // It is called by one of the daemon's background tasks, with no lock held, and must not wait for a disk.
  using Subscriber = std::function<void(const pb::HardwareEvent&)>;

  void Subscribe(Subscriber subscriber) ABSL_LOCKS_EXCLUDED(mutex_);
  // Drops an event that repeats one of the last minute, as a failing device may report thousands.
  void Publish(const pb::HardwareEvent& event) ABSL_LOCKS_EXCLUDED(mutex_);
  // Oldest first.
  std::vector<pb::HardwareEvent> Recent() const ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  mutable absl::Mutex mutex_;
  std::vector<Subscriber> subscribers_ ABSL_GUARDED_BY(mutex_);
  std::deque<pb::HardwareEvent> recent_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ndtrace
