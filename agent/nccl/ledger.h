#pragma once

// The ledger is the record of the NCCL operations that a process enqueues. This turns the profiler plugin's events,
// whatever the interface's version, into its rows in the journal. All of it runs on the job's threads.
// A plan is NCCL's ncclKernelPlan: the operations that one kernel runs.
//
// An eager call gives, on one thread:
//   v5 only:  group call begins, call..., { plan launch begins, the launch, plan launch ends,
//   always:   plan begins, operation... }...,
//   v5 only:  group call ends
// For a plan with network traffic that is captured in a graph, or whose communicator has such plans, "plan begins" and
// its operations come later on a thread of CUDA's: once, or at each replay.

#include <atomic>
#include <cstdint>
#include <memory>

#include "proto/records.h"

namespace ndtrace::nccl {

// What an event's handle stands for. Replays hand back handles that were stopped long ago, so it is all in the handle's
// bits and points to nothing.
struct EventHandle {
  uint32_t group = 0;
  uint32_t graph_place : 24 = 0;
  uint32_t captured : 1 = 0;
  uint32_t autograd : 1 = 0;
  uint32_t ends_group_call : 1 = 0;
  uint32_t ends_plan_launch : 1 = 0;
  uint32_t not_null : 4 = 1;
};
static_assert(sizeof(EventHandle) == sizeof(void*));

// An operation as NCCL's event describes it.
struct Task {
  const char* function = nullptr;
  const char* datatype = nullptr;
  uint64_t count = 0;
  int peer = -1;  // Or the root of a collective.
  uint64_t sequence = 0;
  const char* algorithm = nullptr;
  const char* protocol = nullptr;
};

class Communicator {
 public:
  // Allocates, in NCCL's set-up of a communicator. `size` is 0 if unknown. Null if memory is short.
  static Communicator* Create(int size);

  // Only the first call counts.
  void Announce(uint64_t hash, int rank, const char* name);

  EventHandle BeginGroupCall();
  EventHandle CollectiveCall(EventHandle group, const Task& task, bool captured);
  EventHandle PointToPointCall(EventHandle group, bool captured);
  EventHandle BeginPlanLaunch(EventHandle group);
  // Before v5, the result is the parent of the plan's operations.
  EventHandle BeginPlan();
  void AddOperation(EventHandle handle, const Task& task, bool calls_are_reported);
  static void End(EventHandle handle);

 private:
  enum Lane { kPlain, kCaptured, kReplayed, kLanes };
  struct PeerCounts {
    std::atomic<uint64_t> sends[kLanes];
    std::atomic<uint64_t> receives[kLanes];
  };

  Communicator() = default;

  uint32_t id_ = 0;
  int size_ = 0;
  int device_ = -1;
  int global_rank_ = -1;
  int world_size_ = -1;
  std::atomic<bool> announced_{false};
  std::atomic<uint32_t> captured_calls_{0};
  std::atomic<uint64_t> calls_[kFunctions.size()]{};
  std::atomic<uint64_t> collectives_[kLanes][kFunctions.size()]{};
  // NCCL does not number sends and receives. Pages of peers that are never used stay untouched.
  std::unique_ptr<PeerCounts[], void (*)(void*)> peers_{nullptr, std::free};
};

}  // namespace ndtrace::nccl
