// The job's side of the fake NCCL. With FAKE_NCCL_BY_DLSYM, it looks NCCL's functions up by name, as XLA does.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "tests/fakes/nccl.h"

namespace fake {

struct Task {
  std::string function;  // As NCCL names it: "AllReduce", "Send"...
  size_t count = 0;
  int peer = 0;  // Or root; a rank in the communicator.
  std::string type = "ncclFloat32";
};

// `options` has words for a transport and for "nonblocking". With a `parent`, it is split off by `hash` for a colour.
Communicator* CreateCommunicator(uint64_t hash, int rank, int size, const std::string& options,
                                 Communicator* parent = nullptr);
void DestroyCommunicator(Communicator* communicator);

// "start", "end" or "simulate".
void MarkGroup(const std::string& edge);
// One group of calls, carried by one kernel.
void RunGroup(Communicator* communicator, const std::vector<Task>& tasks, int64_t duration_ns);

}  // namespace fake
