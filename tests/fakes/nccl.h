// A fake NCCL. It moves no data and waits for no peer; it launches kernels and drives the profiler plugin as the real
// one of version FAKE_NCCL_VERSION does (2.18 to 2.30; the default is 22809).
#pragma once

#include <cstddef>
#include <cstdint>

namespace fake {

struct Communicator;

enum class Transport {
  kNvlink,       // A captured kernel reports its tasks once, at capture. Before 2.27 it never does.
  kNetwork,      // A captured kernel reports them at each replay, from the driver's callback thread.
  kBusyNetwork,  // Eager kernels, too, report them from that thread, and before their launch.
  kSymmetric,    // Each collective has a kernel of its own, and is in no plan.
  kCopyEngine    // All-gathers are copies, with no kernel.
};

// In place of ncclConfig_t. It also says what the real one would learn from the peers.
struct Config {
  uint64_t hash = 0;
  int size = 0;
  Transport transport = Transport::kNvlink;
  bool blocking = true;
};

// In place of a stream: how long the call's kernel runs.
struct Stream {
  int64_t duration_ns;
};

struct UniqueId {
  char bytes[128];
};

inline constexpr int kInProgress = 7;

// For the plans that follow, as if they had other peers.
void SetTransport(Communicator* communicator, Transport transport);

extern "C" {
int ncclGetVersion(int* version);
int ncclCommInitRankConfig(Communicator** made, int size, UniqueId id, int rank, Config* config);
int ncclCommSplit(Communicator* parent, int color, int rank, Communicator** made, Config* config);
int ncclCommGetAsyncError(Communicator* communicator, int* state);
int ncclCommDestroy(Communicator* communicator);
int ncclCommCount(Communicator* communicator, int* size);
int ncclCommUserRank(Communicator* communicator, int* rank);
int ncclCommCuDevice(Communicator* communicator, int* device);
int ncclGroupStart();
int ncclGroupEnd();
int ncclGroupSimulateEnd(void* estimate);
int ncclAllReduce(const void*, void*, size_t count, int type, int reduction, Communicator*, Stream*);
int ncclReduceScatter(const void*, void*, size_t count, int type, int reduction, Communicator*, Stream*);
int ncclAllGather(const void*, void*, size_t count, int type, Communicator*, Stream*);
int ncclReduce(const void*, void*, size_t count, int type, int reduction, int root, Communicator*, Stream*);
int ncclBroadcast(const void*, void*, size_t count, int type, int root, Communicator*, Stream*);
int ncclAlltoAll(const void*, void*, size_t count, int type, Communicator*, Stream*);
int ncclSend(const void*, size_t count, int type, int peer, Communicator*, Stream*);
int ncclRecv(void*, size_t count, int type, int peer, Communicator*, Stream*);
int ncclPutSignal(const void*, size_t count, int type, int peer, void* window, size_t offset, int signal, int context,
                  unsigned flags, Communicator*, Stream*);
}

}  // namespace fake
