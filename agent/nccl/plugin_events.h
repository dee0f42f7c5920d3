#pragma once

// Turns the profiler plugin's events, whatever the interface's version, into the ledger's rows. All of it runs on the
// job's threads. A plan is NCCL's ncclKernelPlan: the operations that one kernel runs.
//
// An eager call gives, on one thread:
//   from v5:  group call begins, call..., ncclGroupEnd begins, { plan launch begins, the launch, plan launch ends,
//   always:   plan begins, operation... }...,
//   from v5:  group call ends
// A nonblocking communicator launches, and reports its plans, on a thread of NCCL's. For a plan with network traffic
// that is captured in a graph, or whose communicator has such plans, "plan begins" and its operations come later on a
// thread of CUDA's: once, or at each replay. Symmetric kernels (2.27 on) and broadcasts (2.29 on) are in no plan.

#include <cstdint>

#include "agent/nccl/communicator.h"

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

// In NCCL's set-up of a communicator.
void PrepareForEvents();

EventHandle OnGroupCall();
EventHandle OnCollectiveCall(Communicator& communicator, EventHandle group, const Task& task, bool captured);
EventHandle OnPointToPointCall(EventHandle group, bool captured);
EventHandle OnPlanLaunch(const Communicator& communicator, EventHandle group);
// Before v5, the result is the parent of the plan's operations.
EventHandle OnPlan();
// `has_call_events` says that `parent` is the event of the operation's call.
void OnOperation(Communicator& communicator, EventHandle parent, const Task& task, bool has_call_events);
// Only for the event of a group call or of a plan's launch.
void OnEventEnd(EventHandle handle);

// How many calls the plugin has been told of on this thread.
uint64_t CallEventCount();

}  // namespace ndtrace::nccl
