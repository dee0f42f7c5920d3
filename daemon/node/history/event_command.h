#pragma once

#include <atomic>
#include <deque>
#include <string>
#include <thread>

#include "absl/synchronization/mutex.h"
#include "daemon/node/jobs/options.h"

namespace ndtrace {

// Runs the administrator's command for each event, one at a time and on a thread of its own. An event reaches it only
// on its input, and what it prints goes to the daemon's stderr. Thread-safe.
class EventCommand {
 public:
  static constexpr size_t kMaxWaiting = 256;

  // The options must outlive it. Without a command, it does nothing.
  explicit EventCommand(const NodeOptions& options);
  // Gives the command that is running a moment to end.
  ~EventCommand();

  // It never waits. Past kMaxWaiting, the event is dropped.
  void Submit(std::string json) ABSL_LOCKS_EXCLUDED(mutex_);

  uint64_t succeeded() const { return succeeded_; }
  // It failed, ran out of time or was dropped.
  uint64_t failed() const { return failed_; }

 private:
  void RunAll() ABSL_LOCKS_EXCLUDED(mutex_);
  absl::Status Run(const std::string& json) ABSL_LOCKS_EXCLUDED(mutex_);

  const NodeOptions& options_;
  std::atomic<uint64_t> succeeded_ = 0;
  std::atomic<uint64_t> failed_ = 0;
  std::atomic<int64_t> stop_by_ns_ = INT64_MAX;
  absl::Mutex mutex_;
  absl::CondVar changed_;
  std::deque<std::string> waiting_ ABSL_GUARDED_BY(mutex_);
  uint64_t dropped_ ABSL_GUARDED_BY(mutex_) = 0;  // Those that have not been logged yet.
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

}  // namespace ndtrace
