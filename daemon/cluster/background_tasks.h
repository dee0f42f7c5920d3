#pragma once

#include <atomic>
#include <thread>

#include "base/fd.h"
#include "daemon/cluster/automatic_capture.h"
#include "daemon/cluster/job_events.h"

namespace ndtrace {

// Does a daemon's periodic work until it is destroyed. Each task has its own thread, since any of them can be held up
// for seconds by the disk or by another host.
class BackgroundTasks {
 public:
  BackgroundTasks(Node& node, CoordinatorFactory make_coordinator);
  // Also ends the waits of requests in progress.
  ~BackgroundTasks();

  // When Node::Tick last finished, by MonotonicNs.
  HostTime ticked_at() const { return ticked_at_; }

 private:
  void Repeat(const char* thread_name, std::function<void()> task);
  void CheckForStalls();
  void SaveState();

  Node& node_;
  const CoordinatorFactory make_coordinator_;
  AutomaticCapture automatic_capture_{node_, make_coordinator_};
  JobEvents job_events_{node_, make_coordinator_};
  HostTime next_snapshot_at_{};  // Only CheckForStalls uses this.
  std::atomic<HostTime> ticked_at_{HostTime{MonotonicNs()}};
  const Fd stop_;
  std::vector<std::thread> threads_;
};

}  // namespace ndtrace
