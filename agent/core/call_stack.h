#pragma once

// To NCCL, PyTorch's barrier is a one-element all-reduce like that of a loss. Only the call stack tells them apart.

#include <cstdint>

#include "absl/container/flat_hash_map.h"
#include "agent/core/outbox.h"

namespace ndtrace {

// On a job's thread: puts its return addresses into the journal. About 50 us.
void RecordCallStack(uint32_t group);

// Looks the addresses up, which takes milliseconds and the loader's lock, on one of the agent's threads.
class CallStackResolver {
 public:
  void Resolve(Outbox& outbox);

 private:
  enum class Frame { kOther, kProcessGroup, kBarrier };

  Frame Classify(uintptr_t address);

  absl::flat_hash_map<uintptr_t, Frame> frames_;
};

}  // namespace ndtrace
