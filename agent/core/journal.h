#pragma once

// The journal is the set of ring buffers that the job's threads write their records to. It is static memory, so they
// neither allocate nor wait, and a late callback during exit finds it intact.

#include <atomic>
#include <cstdint>

#include "agent/core/ring.h"
#include "proto/records.h"

namespace ndtrace {

struct CommunicatorInfo {
  uint32_t id;
  uint64_t hash;
  int32_t rank;
  int32_t size;
  int32_t device;  // -1 if unknown.
  // The launcher's variables as they stood then, or -1: Ray sets them in a worker that is already running.
  int32_t global_rank;
  int32_t world_size;
  char name[96];
};

struct ThreadName {
  uint32_t id;
  char name[16];
};

// A range's name takes as many consecutive pieces from its thread as it needs.
struct RangePiece {
  int64_t time_ns;
  uint64_t key;
  uint32_t thread;
  uint16_t offset;  // Of `text` in the name.
  uint16_t length;  // Of the whole name.
  bool begins;
  bool stacked;
  char text[62];
};

struct CallStack {
  static constexpr int kMaxFrames = 32;

  int64_t time_ns;
  uint32_t group;
  int depth;
  uintptr_t frames[kMaxFrames];
};

// What the job's threads have learned of the process's NCCL.
struct NcclFacts {
  std::atomic<bool> in_use{false};  // It has registered with NVTX, which every version does at its first call.
  std::atomic<int> version{0};      // 0 unless a loaded library exports its functions.
  std::atomic<uint32_t> interface { 0 };
  std::atomic<bool> calls_are_wrapped{false};
  std::atomic<bool> has_plugin_communicator{false};   // One that the wrappers did not see made.
  std::atomic<bool> has_unknown_communicator{false};  // A wrapped call named such a one.
  std::atomic<const char*> problem{nullptr};          // Static text.
};

struct Journal {
  // False in a process that loaded the library only as a plugin, or with NDTRACE_DISABLE.
  std::atomic<bool> injected{false};
  // Set when one of the agent's threads has stopped for good.
  std::atomic<bool> failed{false};
  // Differs for each recording, and is 0 between them.
  std::atomic<uint32_t> epoch{0};
  std::atomic<uint32_t> shortened_names{0};
  NcclFacts nccl;
  // The ids of the threads that have last begun to launch work or to name ranges in a recording.
  std::atomic<uint32_t> recent_threads[64]{};
  std::atomic<uint32_t> recent_thread_count{0};

  Ring<CommunicatorInfo, 1 << 10> communicators;
  Ring<Operation, 1 << 15> operations;

  // These are written only while recording.
  Ring<ThreadName, 1 << 13> threads;
  Ring<Launch, 1 << 17> launches;
  Ring<PlanLaunch, 1 << 14> plan_launches;
  Ring<GraphNode, 1 << 16> graph_nodes;
  Ring<RangePiece, 1 << 15> ranges;
  Ring<CallStack, 1 << 10> call_stacks;
};

extern constinit Journal journal;

inline bool Recording() { return journal.epoch.load(std::memory_order_relaxed) != 0; }

// What the agent knows about one of the job's threads.
struct JobThread {
  uint32_t id = 0;
  bool autograd = false;
  uint32_t announced_epoch = 0;
  // The group call whose kernels NCCL is launching on it, or 0.
  uint32_t launching_group = 0;

  // The last kernel that it launched, which NCCL's next event on this thread claims.
  struct LastKernel {
    uint32_t epoch = 0;
    uint32_t correlation = 0;
    bool captured = false;
  } last_kernel;
};

void RegisterThread(JobThread& thread, uint32_t epoch);

// In a shared library, a thread-local's address comes from a call into the loader, which GCC repeats at each use unless
// it cannot see what the address is of.
template <typename T>
T& LookUpOnce(T& thread_local_variable) {
  T* address = &thread_local_variable;
  asm("" : "+r"(address));
  return *address;
}

// The calling thread's state. Its name goes into the journal once in each recording.
inline JobThread& ThisThread() {
  static constinit thread_local JobThread this_thread;
  JobThread& thread = LookUpOnce(this_thread);
  const uint32_t epoch = journal.epoch.load(std::memory_order_relaxed);
  if (thread.id == 0 || (epoch != 0 && epoch != thread.announced_epoch)) [[unlikely]]
    RegisterThread(thread, epoch);
  return thread;
}

}  // namespace ndtrace
