#pragma once

// The ledger is the record of the NCCL operations that a process enqueues. Their calls are the best source for it:
// every rank makes them in the same order, whereas NCCL reports what it then does with them on some ranks only, late,
// or never.
//
// This keeps the calling thread's group call: an outermost ncclGroupStart and ncclGroupEnd, or a call outside any. Both
// the wrappers and the plugin's API events feed it.

#include <cstdint>

#include "agent/nccl/communicator.h"

namespace ndtrace::nccl {

// Group calls and plans share these numbers, which start from 1.
uint32_t NextGroupOrPlan();

// The number of the thread's group call. It begins one if there is none.
uint32_t OpenGroupCall();

struct Call {
  uint8_t function = 0;
  uint64_t count = 0;
  uint8_t element_bytes = 1;
  int peer = -1;  // Or the root of a collective.
  bool captured = false;
};

// The row for an operation, without its numbers.
Operation DescribeOperation(const Communicator& communicator, const Call& call, uint32_t group);

// Returns the place of a captured collective among its communicator's, from 1, and otherwise 0.
uint32_t AddCall(Communicator& communicator, const Call& call);

// Writes the calls to the journal. It comes before NCCL acts on them, which may block until the peers do too. From here
// to the group call's end, the kernels that the thread launches are NCCL's.
void SubmitGroupCall();
// Forgets the calls, for a group that is only simulated.
void DiscardCalls();
void EndGroupCall();

// Notes an operation that has no kernel, and so cannot be timed. `group` is that of its call's row, or 0 if it has
// none.
void AddOperationWithoutKernel(uint32_t group);

}  // namespace ndtrace::nccl
