#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>

#include "proto/ingest.pb.h"

namespace ndtrace {

// The id of a recording that the agent began by itself.
inline constexpr uint64_t kSelfStarted = 1;

// The state that the agent's threads and its exit handler share: the daemon's directive, and the progress of exit.
class ControlState {
 public:
  struct State {
    pb::Directive directive;
    int64_t no_daemon_since_ns = 0;  // 0 while connected.
    bool exiting = false;
    bool recorder_done = false;
    bool uplink_done = false;
    bool sampler_done = false;  // The exit does not wait for it.
    uint64_t version = 0;
  };

  void Edit(auto edit) {
    const std::lock_guard lock(mutex_);
    edit(state_);
    ++state_.version;
    changed_.notify_all();
  }

  void Set(bool State::*flag) {
    Edit([&](State& state) { state.*flag = true; });
  }

  // The state, once it differs from `seen` or the time is up.
  State Await(const State& seen, int64_t timeout_ns) {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, std::chrono::nanoseconds(timeout_ns), [&] { return state_.version != seen.version; });
    return state_;
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  State state_;
};

}  // namespace ndtrace
