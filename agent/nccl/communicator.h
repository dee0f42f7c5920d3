#pragma once

#include <atomic>
#include <cstdint>

#include "proto/records.h"

namespace ndtrace::nccl {

// What the ledger keeps for one of NCCL's communicators: its id, and the counts that number its operations. It is never
// freed, since a call on another thread may still hold it. All of it runs on the job's threads.
class Communicator {
 public:
  // Operations in graphs are counted apart from the others.
  enum Lane { kPlain, kCaptured, kReplayed, kLanes };

  // Allocates, in NCCL's set-up of a communicator. `most_ranks` is 0 if unknown. Null if memory is short.
  static Communicator* Create(int most_ranks, bool wrapped);
  // Frees the counts of sends and receives. NCCL must be done with the communicator.
  void Close();

  // Only the first call counts. `size` is 0, and `device` -1, if unknown.
  void Announce(uint64_t hash, int rank, int size, int device, const char* name);
  bool announced() const { return announced_.load(std::memory_order_acquire); }

  uint32_t id() const { return id_; }
  // Whether its operations come from the wrapped calls, which the plugin's events then only repeat.
  bool wrapped() const { return wrapped_; }
  // Where it was made, or -1.
  int creating_device() const { return creating_device_; }
  bool has_one_rank() const { return size_.load(std::memory_order_relaxed) == 1; }

  // The sequence number of the next operation like this one.
  uint64_t NextSequence(Lane lane, const Operation& operation);
  bool HasCounted(Lane lane, const Operation& operation);
  uint32_t NextGraphPlace() { return captured_collectives_.fetch_add(1, std::memory_order_relaxed) + 1; }

  void NoteCaptured(const Operation& operation);
  // Never false for an operation with the function, size and peer of one that was noted.
  bool MayHaveBeenCaptured(const Operation& operation) const;

  // The latest group call. NCCL admits no other until it has launched that one's kernels.
  std::atomic<uint32_t> last_group{0};
  // A bit for each function whose operations can no longer be numbered.
  std::atomic<uint32_t> unnumbered_functions{0};

 private:
  struct PeerCounts {
    std::atomic<uint64_t> sends[kLanes];
    std::atomic<uint64_t> receives[kLanes];
  };
  static constexpr size_t kCapturedWords = 16;

  Communicator() = default;
  // Null for a peer that is out of range.
  std::atomic<uint64_t>* CountOf(Lane lane, const Operation& operation);

  Communicator* older_ = nullptr;  // Keeps all of them reachable, for leak checkers.
  uint32_t id_ = 0;
  bool wrapped_ = false;
  int most_ranks_ = 0;
  int creating_device_ = -1;
  int global_rank_ = -1;
  int world_size_ = -1;
  std::atomic<int> size_{0};
  std::atomic<bool> announced_{false};
  std::atomic<uint32_t> captured_collectives_{0};
  std::atomic<uint64_t> captured_[kCapturedWords]{};  // A Bloom filter.
  std::atomic<uint64_t> collectives_[kLanes][kFunctions.size()]{};
  // NCCL does not number sends and receives. Pages of peers that are never used stay untouched.
  PeerCounts* peers_ = nullptr;
};

}  // namespace ndtrace::nccl
