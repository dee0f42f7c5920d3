// A fake NCCL. It moves no data and waits for no peer; it launches kernels and drives the profiler plugin as the real
// one does. FAKE_NCCL_INTERFACE (1 to 5, the default) is the newest plugin interface that it knows, and 0 an NCCL
// without plugins.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace fake {

struct Communicator;

struct Task {
  std::string function;  // As NCCL names it: "AllReduce", "Send"...
  size_t count = 0;
  int peer = 0;  // Or root; a rank in the communicator.
  std::string type = "ncclFloat32";
};

enum class Transport {
  kNvlink,      // A captured kernel reports its tasks once, at capture.
  kNetwork,     // A captured kernel reports them at each replay, from the driver's callback thread.
  kBusyNetwork  // Eager kernels, too, report them from that thread, and before their launch.
};

// The communicator is never freed.
Communicator* CreateCommunicator(uint64_t hash, int rank, int size, Transport transport);
void DestroyCommunicator(Communicator* communicator);

// One group of calls, carried by one kernel.
void RunGroup(Communicator* communicator, const std::vector<Task>& tasks, int64_t duration_ns);

}  // namespace fake
