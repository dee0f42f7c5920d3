#pragma once

// The part of NCCL's profiler plugin interface, v1 to v6, that the agent uses. NCCL installs no header for it.
// Descriptors are only read through pointers that NCCL passes, so members that the agent ignores are left out of the
// unions.

#include <cstddef>
#include <cstdint>

namespace ndtrace::nccl {

using Result = int;  // 0 is success.

// v6 only adds events to v5.
inline constexpr int kNewestInterface = 6;

enum EventType : uint64_t {
  kGroup = 1 << 0,  // One kernel's worth of operations, which NCCL calls a plan.
  kColl = 1 << 1,
  kP2p = 1 << 2,
  kProxyOp = 1 << 3,
  kProxyStep = 1 << 4,
  kProxyControl = 1 << 5,
  kKernelChannel = 1 << 6,
  kNetPlugin = 1 << 7,
  kGroupApi = 1 << 8,  // This and the following: v5.
  kCollApi = 1 << 9,
  kP2pApi = 1 << 10,
  kKernelLaunch = 1 << 11,
  kCopyEngineColl = 1 << 12,  // This and the following: v6.
  kCopyEngineSync = 1 << 13,
  kCopyEngineBatch = 1 << 14,
};

// A state of a kGroupApi event: the outermost ncclGroupEnd has been called.
inline constexpr int kGroupEndBegins = 24;

// v1 has NCCL's own numbers where later versions have names.
struct P2pV1 {
  const char* name;
  uint64_t hash;
  uint8_t function;
  void* buffer;
  uint8_t datatype;
  size_t count;
  int peer;
};

struct CollV1 {
  const char* name;
  uint64_t hash;
  uint64_t sequence;
  uint8_t function;
  const void* send_buffer;
  void* receive_buffer;
  size_t count;
  int root;
  uint8_t datatype;
  uint32_t reduction;
  size_t traffic_bytes;
  uint8_t channels;
  uint8_t warps;
  uint8_t algorithm;
  uint8_t protocol;
};

struct P2pV2 {
  const char* name;
  uint64_t hash;
  const char* function;
  void* buffer;
  const char* datatype;
  size_t count;
  int peer;
};

struct CollV2 {
  const char* name;
  uint64_t hash;
  uint64_t sequence;
  const char* function;
  const void* send_buffer;
  void* receive_buffer;
  size_t count;
  int root;
  const char* datatype;
  size_t traffic_bytes;
  uint8_t channels;
  uint8_t warps;
  const char* algorithm;
  const char* protocol;
};

struct CollV3 {
  const char* name;
  uint64_t hash;
  uint64_t sequence;
  const char* function;
  const void* send_buffer;
  void* receive_buffer;
  size_t count;
  int root;
  const char* datatype;
  uint8_t channels;
  uint8_t warps;
  const char* algorithm;
  const char* protocol;
};

struct CollV4 {
  uint64_t sequence;
  const char* function;
  const void* send_buffer;
  void* receive_buffer;
  size_t count;
  int root;
  const char* datatype;
  uint8_t channels;
  uint8_t warps;
  const char* algorithm;
  const char* protocol;
};

struct P2pV4 {
  const char* function;
  void* buffer;
  const char* datatype;
  size_t count;
  int peer;
  uint8_t channels;
};

struct CollV5 : CollV4 {
  void* plan;
};

struct P2pV5 : P2pV4 {
  void* plan;
};

struct CollApi {
  const char* function;
  size_t count;
  const char* datatype;
  int root;
  void* stream;
  bool captured;
};

struct P2pApi {
  const char* function;
  size_t count;
  const char* datatype;
  void* stream;
  bool captured;
};

template <typename Coll, typename P2p>
struct EventBeforeV5 {
  uint8_t type;
  void* parent;
  int rank;
  union {
    Coll coll;
    P2p p2p;
  };
};

using EventV1 = EventBeforeV5<CollV1, P2pV1>;
using EventV2 = EventBeforeV5<CollV2, P2pV2>;
using EventV3 = EventBeforeV5<CollV3, P2pV2>;
using EventV4 = EventBeforeV5<CollV4, P2pV4>;

struct EventV5 {
  uint64_t type;
  void* parent;
  int rank;
  union {
    CollV5 coll;
    P2pV5 p2p;
    CollApi coll_api;
    P2pApi p2p_api;
  };
};

template <typename Init, typename Event>
struct Plugin {
  using EventType = Event;

  const char* name;
  Init* init;
  Result (*start_event)(void* context, void** handle, Event* event);
  Result (*stop_event)(void* handle);
  Result (*record_event_state)(void* handle, int state, void* arguments);
  Result (*finalize)(void* context);
};

using InitV1 = Result(void** context, int* mask);
using InitV4 = Result(void** context, int* mask, const char* name, uint64_t hash, int nodes, int size, int rank,
                      void* logger);
using InitV5 = Result(void** context, uint64_t hash, int* mask, const char* name, int nodes, int size, int rank,
                      void* logger);

using PluginV1 = Plugin<InitV1, EventV1>;
using PluginV2 = Plugin<InitV1, EventV2>;
using PluginV3 = Plugin<InitV1, EventV3>;
using PluginV4 = Plugin<InitV4, EventV4>;
using PluginV5 = Plugin<InitV5, EventV5>;

}  // namespace ndtrace::nccl
