#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <tuple>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "daemon/digest/step_counter.h"
#include "daemon/node/jobs/enqueue_pauses.h"
#include "proto/records.h"
#include "proto/snapshot.pb.h"

namespace ndtrace {

// A process's ledger: the NCCL operations that it enqueued last, in bounded memory. Not thread-safe.
class RecentOperations {
 public:
  static constexpr size_t kRingSize = 4096;
  static constexpr size_t kMaxChannels = 16'384;

  absl::Status Add(const pb::Operations& operations);
  absl::Status Add(const pb::PlanLaunches& launches);
  // For a process that is several ranks, whose threads enqueue in any order: the GPU of each communicator. Groups then
  // go by GPU, and steps are counted on the one that came first.
  void SetGpus(std::map<uint32_t, uint32_t> gpus) { gpus_ = std::move(gpus); }
  const std::map<uint32_t, uint32_t>& gpus() const { return gpus_; }

  // The snapshot's history has at most `most` operations.
  pb::LedgerSnapshot Snapshot(size_t most = kRingSize) const;
  // How many operations follow the first one of this kernel launch, if the ring still has that.
  std::optional<size_t> CountAfter(uint32_t correlation) const;

  uint64_t total() const { return total_; }
  uint64_t total_bytes() const { return total_bytes_; }
  // Whether it began with the process's first operations. After a restart of the daemon it does not.
  bool from_start() const { return from_start_; }
  // An upper estimate of its memory on the heap.
  size_t bytes() const;

  StepCounter& steps() { return steps_; }
  const EnqueuePauses& pauses() const { return pauses_; }

 private:
  // Sequence numbers count separately for each communicator, function and, for a send or receive, peer (else -1).
  using ChannelKey = std::tuple<uint32_t, uint8_t, int32_t>;
  struct Channel {
    ChannelKey key;
    uint64_t count = 0;
  };
  struct Entry {
    uint32_t channel;
    uint32_t group;
    uint32_t correlation;
    uint64_t bytes;
  };

  static ChannelKey ChannelOf(const Operation& operation);
  void Keep(const Operation& operation);
  void ForgetChannel(const ChannelKey& key);
  void NoteLaunch(uint32_t correlation, uint32_t group);
  uint32_t GpuOf(uint32_t communicator) const;

  std::deque<Entry> ring_;  // Oldest first, without a gap.
  // The latest kernels' correlations and group calls. An operation that is known from its call has only the second.
  std::deque<std::pair<uint32_t, uint32_t>> launches_;
  // These outlast the ring, so that a quiet communicator is not forgotten beside a busy one.
  std::vector<Channel> channels_;
  absl::flat_hash_map<ChannelKey, uint32_t> channel_indices_;
  std::map<uint32_t, uint32_t> gpus_;
  std::optional<uint32_t> first_communicator_;
  StepCounter steps_;
  EnqueuePauses pauses_;
  uint64_t total_ = 0;
  uint64_t total_bytes_ = 0;
  bool from_start_ = false;
  bool partial_ = false;
  bool graphs_ = false;
  bool unlisted_ = false;
};

}  // namespace ndtrace
