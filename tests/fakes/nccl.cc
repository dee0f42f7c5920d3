// The plugin's structures are declared here a second time, apart from the agent's, so that a slip in either shows.
#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <map>
#include <new>

#include "tests/fakes/collectives.h"
#include "tests/fakes/gpu.h"

namespace fake {

struct Communicator {
  uint64_t hash;
  int rank;
  Transport transport;
  void* context = nullptr;
  std::map<std::string, uint64_t> next_sequence;
};

namespace {

constexpr int kGroup = 1 << 0, kColl = 1 << 1, kP2p = 1 << 2, kProxyOp = 1 << 3;
constexpr int kGroupApi = 1 << 8, kCollApi = 1 << 9, kP2pApi = 1 << 10, kKernelLaunch = 1 << 11;
constexpr uint32_t kNcclStream = 20;

// A structure that is filled field by field, each at its natural alignment.
class Descriptor {
 public:
  template <typename... Fields>
  Descriptor& Add(Fields... fields) {
    (Put(fields), ...);
    return *this;
  }

  Descriptor& Align(size_t alignment) {
    size_ = (size_ + alignment - 1) / alignment * alignment;
    return *this;
  }

  void* data() { return bytes_; }

 private:
  template <typename Field>
  void Put(Field field) {
    Align(alignof(Field));
    new (bytes_ + size_) Field(field);
    size_ += sizeof(Field);  // NOLINT(bugprone-sizeof-expression): some fields are pointers.
  }

  alignas(8) char bytes_[160] = {};
  size_t size_ = 0;
};

struct Plugin {
  const char* name;
  void* init;
  int (*start_event)(void* context, void** handle, void* descriptor);
  int (*stop_event)(void* handle);
  int (*record_event_state)(void* handle, int state, void* arguments);
  int (*finalize)(void* context);
};

int newest_version = 5;
int version = 0;
void* library = nullptr;
const Plugin* plugin = nullptr;
int live_communicators = 0;
int event_mask = 0;

void LoadPlugin() {
  if (const char* chosen = std::getenv("FAKE_NCCL_INTERFACE")) newest_version = std::atoi(chosen);
  const char* name = std::getenv("NCCL_PROFILER_PLUGIN");
  if (newest_version == 0) return;
  const std::string path = name != nullptr ? name : "libnccl-profiler.so";
  library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) library = dlopen(("libnccl-profiler-" + path + ".so").c_str(), RTLD_NOW | RTLD_LOCAL);
  for (version = newest_version; library != nullptr && version > 0; --version) {
    plugin = static_cast<const Plugin*>(dlsym(library, ("ncclProfiler_v" + std::to_string(version)).c_str()));
    if (plugin != nullptr) return;
  }
}

template <typename... Arguments>
void Initialize(Arguments... arguments) {
  reinterpret_cast<int (*)(Arguments...)>(plugin->init)(arguments...);
}

Descriptor Header(int type, void* parent, int rank) {
  Descriptor descriptor;
  version >= 5 ? descriptor.Add<uint64_t>(type) : descriptor.Add<uint8_t>(type);
  return descriptor.Add(parent, rank).Align(8);
}

void* Start(const Communicator& communicator, Descriptor descriptor) {
  void* handle = nullptr;
  plugin->start_event(communicator.context, &handle, descriptor.data());
  return handle;
}

void Stop(void* handle) {
  if (handle != nullptr) plugin->stop_event(handle);
}

bool IsP2p(const Task& task) { return task.function == "Send" || task.function == "Recv"; }

struct Plan {
  Communicator* communicator;
  std::vector<Task> tasks;
  std::vector<void*> api_events;  // Long stopped by the time of a replay.
  int mask;
  bool captured;
};

uint8_t NumberOf(const char* name, const std::vector<std::string>& names) {
  return std::find(names.begin(), names.end(), name) - names.begin();
}

Descriptor Describe(const Plan& plan, size_t index, void* group) {
  const Communicator& communicator = *plan.communicator;
  Task task = plan.tasks[index];
  const char* function = plan.tasks[index].function.c_str();
  const char* type = plan.tasks[index].type.c_str();
  if (task.function == "AllGather" || task.function == "Broadcast") {
    task.count *= task.type == "ncclFloat32" ? 4 : 2;
    type = "ncclInt8";
  }
  void* const none = nullptr;
  const uint8_t channels = 2, warps = 16;
  Descriptor descriptor =
      Header(IsP2p(task) ? kP2p : kColl, version >= 5 ? plan.api_events[index] : group, communicator.rank);
  if (version <= 3) descriptor.Add(none, newest_version <= 3 ? communicator.hash : 0);
  if (version == 1) {
    const uint8_t which =
        NumberOf(function, {"Broadcast", "Reduce", "AllGather", "ReduceScatter", "AllReduce", "", "Send", "Recv"});
    const uint8_t kind = NumberOf(type, {"ncclInt8", "", "", "", "", "", "", "ncclFloat32", "", "ncclBfloat16"});
    if (IsP2p(task)) return descriptor.Add(which, none, kind, task.count, task.peer);
    descriptor.Add(plan.communicator->next_sequence[task.function]++, which, none, none, task.count, task.peer, kind);
    return descriptor.Add(/*sum*/ 0, 8 * task.count, channels, warps, /*ring*/ uint8_t{1}, /*simple*/ uint8_t{2});
  }
  if (IsP2p(task)) {
    descriptor.Add(function, none, type, task.count, task.peer);
    if (version >= 4) descriptor.Add(channels);
  } else {
    uint64_t& sequence = plan.communicator->next_sequence[task.function];
    descriptor.Add(plan.captured ? sequence : sequence++, function, none, none, task.count, task.peer, type);
    if (version == 2) descriptor.Add(/*traffic bytes*/ 8 * task.count);
    descriptor.Add(channels, warps, "RING", "SIMPLE");
  }
  return version >= 5 ? descriptor.Add(group) : descriptor;
}

void ReportTasks(const Plan& plan) {
  void* group = nullptr;
  if (plan.mask & (kGroup | kColl | kP2p | kProxyOp)) group = Start(*plan.communicator, Header(kGroup, nullptr, 0));
  std::vector<void*> events;
  for (size_t i = 0; i < plan.tasks.size(); ++i) {
    const Descriptor descriptor = Describe(plan, i, group);
    const int wanted = (IsP2p(plan.tasks[i]) ? kP2p : kColl) | kProxyOp;
    if (plan.mask & wanted) events.push_back(Start(*plan.communicator, descriptor));
  }
  for (void* event : events) Stop(event);
  Stop(group);
  if (!(plan.mask & kProxyOp)) return;
  for (void* event : events) {
    void* transfer = Start(*plan.communicator, Header(kProxyOp, event, 0));
    if (transfer != nullptr) plugin->record_event_state(transfer, /*in progress*/ 19, nullptr);
    Stop(transfer);
  }
  // With PXN the proxy also works for another process, and reports that one's pointers.
  const Communicator foreign{.context = reinterpret_cast<void*>(0xbad0)};
  Stop(Start(foreign, Header(kProxyOp, reinterpret_cast<void*>(0xbad8), 0)));
}

// Returns the group's event.
void* ReportCalls(Plan& plan) {
  plan.api_events.resize(plan.tasks.size());
  if (version < 5 || plan.mask == 0) return nullptr;
  void* const stream = nullptr;
  void* group = Start(*plan.communicator, Header(kGroupApi, nullptr, 0).Add(plan.captured, /*depth*/ 1));
  for (size_t i = 0; i < plan.tasks.size(); ++i) {
    const Task& task = plan.tasks[i];
    if (!(plan.mask & ((IsP2p(task) ? kP2pApi | kP2p : kCollApi | kColl) | kProxyOp))) continue;
    Descriptor descriptor = Header(IsP2p(task) ? kP2pApi : kCollApi, group, 0);
    descriptor.Add(task.function.c_str(), task.count, task.type.c_str());
    if (!IsP2p(task)) descriptor.Add(task.peer);
    plan.api_events[i] = Start(*plan.communicator, descriptor.Add(stream, plan.captured));
    Stop(plan.api_events[i]);
  }
  return group;
}

std::string KernelName(const Task& task) {
  const std::string name = IsP2p(task) ? "ncclDevKernel_SendRecv" : "ncclDevKernel_" + task.function + "_RING_LL";
  return "_Z" + std::to_string(name.size()) + name + "24ncclDevKernelArgsStorageILm4096EE";
}

}  // namespace

Communicator* CreateCommunicator(uint64_t hash, int rank, int size, Transport transport) {
  if (live_communicators++ == 0) LoadPlugin();
  auto* communicator = new Communicator{hash, rank, transport};
  if (plugin == nullptr) return communicator;
  void* const none = nullptr;
  const int nodes = 1;
  if (version <= 3) Initialize(&communicator->context, &event_mask);
  if (version == 4) Initialize(&communicator->context, &event_mask, none, hash, nodes, size, rank, none);
  if (version == 5) Initialize(&communicator->context, hash, &event_mask, none, nodes, size, rank, none);
  return communicator;
}

void DestroyCommunicator(Communicator* communicator) {
  if (plugin != nullptr) plugin->finalize(communicator->context);
  if (--live_communicators > 0 || library == nullptr) return;
  dlclose(library);
  library = nullptr;
  plugin = nullptr;
}

void RunGroup(Communicator* communicator, const std::vector<Task>& tasks, int64_t duration_ns) {
  const int mask = plugin != nullptr ? std::atomic_ref(event_mask).load() : 0;
  Plan plan{communicator, tasks, {}, mask, IsCapturing()};
  void* group = ReportCalls(plan);

  const Transport transport = communicator->transport;
  const bool deferred = transport == Transport::kBusyNetwork || (transport == Transport::kNetwork && plan.captured);
  if (deferred) LaunchHostFunction([plan] { ReportTasks(plan); });
  void* launch = nullptr;
  if (version >= 5 && (mask & kKernelLaunch)) launch = Start(*communicator, Header(kKernelLaunch, group, 0));
  Launch({.name = KernelName(tasks.front()), .duration_ns = duration_ns, .stream = kNcclStream});
  Stop(launch);
  // Up to NCCL 2.26, a captured kernel that needs no network is never reported.
  if (!deferred && (!plan.captured || version >= 4)) ReportTasks(plan);
  Stop(group);
}

}  // namespace fake

extern "C" int ncclGetVersion(int* version) {
  const char* chosen = std::getenv("FAKE_NCCL_VERSION");
  *version = chosen != nullptr ? std::atoi(chosen) : 22809;
  return 0;
}
