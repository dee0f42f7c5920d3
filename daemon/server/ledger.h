#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <tuple>

#include "absl/status/status.h"
#include "daemon/server/step_counter.h"
#include "proto/records.h"

namespace ndtrace {

// The NCCL operations that one process enqueued last, in bounded memory. Not thread-safe.
class RecentOperations {
 public:
  static constexpr size_t kRingSize = 4096;
  static constexpr size_t kMaxChannels = 16'384;

  // Communicator, function, and the peer of a send or receive (else -1): what sequence numbers count by.
  using Channel = std::tuple<uint32_t, uint8_t, int32_t>;

  absl::Status Add(const pb::Operations& operations);

  // Oldest first.
  const std::deque<Operation>& ring() const { return ring_; }
  // Outlasts the ring, so that a quiet communicator is not forgotten beside a busy one.
  const std::map<Channel, Operation>& latest() const { return latest_; }
  uint64_t total() const { return total_; }
  uint64_t total_bytes() const { return total_bytes_; }
  // Whether it began with the process's first operations, as it does not in a restarted daemon.
  bool from_start() const { return from_start_; }
  // Operations that `latest` had no room for.
  uint64_t untracked() const { return untracked_; }

  // About what it takes up, if that is more than usual.
  size_t bytes() const { return 2 * sizeof(Operation) * latest_.size(); }

  StepCounter& steps() { return steps_; }

 private:
  std::deque<Operation> ring_;
  std::map<Channel, Operation> latest_;
  StepCounter steps_;
  uint64_t total_ = 0;
  uint64_t total_bytes_ = 0;
  bool from_start_ = false;
  uint64_t untracked_ = 0;
};

}  // namespace ndtrace
