// The plugin's structures are declared here a second time, apart from the agent's, so that a slip in either shows.
#include "tests/fakes/nccl.h"

#include <cuda.h>
#include <dlfcn.h>
#include <nvtx3/nvToolsExt.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <functional>
#include <map>
#include <new>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "tests/fakes/gpu.h"

namespace fake {

struct Communicator {
  Config config;
  int rank = 0;
  CUdevice device = 0;
  std::function<void()> finish_split;
  void* context = nullptr;
  std::map<std::string, uint64_t> next_sequence;
};

namespace {

constexpr int kGroup = 1 << 0, kColl = 1 << 1, kP2p = 1 << 2, kProxyOp = 1 << 3;
constexpr int kGroupApi = 1 << 8, kCollApi = 1 << 9, kP2pApi = 1 << 10, kKernelLaunch = 1 << 11;
constexpr int kCopyEngineColl = 1 << 12;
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

int Version() {
  const char* chosen = std::getenv("FAKE_NCCL_VERSION");
  return chosen != nullptr ? std::atoi(chosen) : 22809;
}

const int nccl_version = Version();
// The plugin's interfaces came with these releases.
const int newest_version = std::ranges::count_if(std::initializer_list<int>{22300, 22400, 22600, 22700, 22800, 22900},
                                                 [](int release) { return nccl_version >= release; });
int version = 0;
void* library = nullptr;
const Plugin* plugin = nullptr;
int live_communicators = 0;
int event_mask = 0;

void LoadPlugin() {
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

struct Task {
  std::string function;
  size_t count;
  int peer;
  std::string type;
  int64_t duration_ns;
  void* api_event = nullptr;  // Long stopped by the time of a replay.
};

bool IsP2p(const Task& task) { return task.function == "Send" || task.function == "Recv"; }

struct Plan {
  Communicator* communicator;
  std::vector<Task> tasks;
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
  Descriptor descriptor = Header(IsP2p(task) ? kP2p : kColl, version >= 5 ? task.api_event : group, communicator.rank);
  if (version <= 3) descriptor.Add(none, newest_version <= 3 ? communicator.config.hash : 0);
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
    descriptor.Add(plan.captured && nccl_version >= 22700 ? sequence : sequence++, function, none, none, task.count,
                   task.peer, type);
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

std::string KernelName(const std::string& name) {
  return "_Z" + std::to_string(name.size()) + name + "24ncclDevKernelArgsStorageILm4096EE";
}

// The calling thread's open group.
struct Group {
  int depth = 0;
  void* event = nullptr;
  std::vector<Plan> plans;  // One a communicator.
};
thread_local Group open_group;

bool UsesCopyEngine(const Communicator& communicator, const Task& task) {
  return communicator.config.transport == Transport::kCopyEngine && task.function == "AllGather";
}

void ReportCall(Plan& plan, Task& task) {
  if (version < 5 || plan.mask == 0 || (UsesCopyEngine(*plan.communicator, task) && nccl_version < 22900)) return;
  if (open_group.event == nullptr) {
    open_group.event = Start(*plan.communicator, Header(kGroupApi, nullptr, 0).Add(plan.captured, open_group.depth));
  }
  if (!(plan.mask & ((IsP2p(task) ? kP2pApi | kP2p : kCollApi | kColl) | kProxyOp))) return;
  Descriptor descriptor = Header(IsP2p(task) ? kP2pApi : kCollApi, open_group.event, 0);
  descriptor.Add(task.function.c_str(), task.count, task.type.c_str());
  if (!IsP2p(task)) descriptor.Add(task.peer);
  task.api_event = Start(*plan.communicator, descriptor.Add(/*stream*/ nullptr, plan.captured));
  Stop(task.api_event);
}

void LaunchPlan(Plan plan, void* group) {
  Communicator& communicator = *plan.communicator;
  const Transport transport = communicator.config.transport;
  SetDevice(communicator.device);
  const Task first = plan.tasks.front();
  Work kernel{.duration_ns = first.duration_ns, .stream = kNcclStream};
  if (transport == Transport::kSymmetric && !IsP2p(first)) {
    for (const Task& task : plan.tasks) kernel.name = KernelName("ncclSymkDevKernel_" + task.function), Launch(kernel);
    return;
  }
  if (UsesCopyEngine(communicator, first)) {
    if (version >= 6 && (plan.mask & kCopyEngineColl)) Stop(Start(communicator, Header(kCopyEngineColl, nullptr, 0)));
    return Launch({.kind = WorkKind::kCopy, .duration_ns = first.duration_ns, .stream = kNcclStream});
  }
  // From 2.29, broadcasts are scheduled apart, and are in no list that the profiler reads.
  if (nccl_version >= 22900) std::erase_if(plan.tasks, [](const Task& task) { return task.function == "Broadcast"; });
  const bool reports = plugin != nullptr && !plan.tasks.empty();
  const bool deferred = transport == Transport::kBusyNetwork || (transport == Transport::kNetwork && plan.captured);
  if (reports && deferred) LaunchHostFunction([plan] { ReportTasks(plan); });
  void* launch = nullptr;
  if (reports && version >= 5 && (plan.mask & kKernelLaunch))
    launch = Start(communicator, Header(kKernelLaunch, group, 0));
  kernel.name = KernelName(IsP2p(first) ? "ncclDevKernel_SendRecv" : "ncclDevKernel_" + first.function + "_RING_LL");
  Launch(kernel);
  Stop(launch);
  // Up to 2.26, a plan that needs no network is not reported if it is captured, or if launches block.
  const bool silent = nccl_version < 22700 && transport == Transport::kNvlink &&
                      (plan.captured || std::getenv("CUDA_LAUNCH_BLOCKING") != nullptr);
  if (reports && !deferred && !silent) ReportTasks(plan);
}

int EndGroup(bool launches) {
  if (--open_group.depth > 0) return 0;
  Group group = std::exchange(open_group, {});
  if (group.event != nullptr) plugin->record_event_state(group.event, /*ncclGroupEnd begins*/ 24, nullptr);
  if (nccl_version >= 22600)
    std::ranges::sort(group.plans, {}, [](auto& plan) { return plan.communicator->config.hash; });
  const auto launch = [&] {
    CUdevice device = 0;
    cuCtxGetDevice(&device);
    for (const Plan& plan : group.plans) LaunchPlan(plan, group.event);
    SetDevice(device);
  };
  const bool blocking = group.plans.empty() || group.plans[0].communicator->config.blocking;
  if (launches) blocking ? launch() : std::thread(launch).join();
  Stop(group.event);
  return blocking ? 0 : kInProgress;
}

int Enqueue(Communicator* communicator, const char* function, size_t count, int type, int peer, const Stream* stream) {
  Task task{function, count, peer, type == 7 ? "ncclFloat32" : "ncclBfloat16", stream->duration_ns};
  if (!IsP2p(task) && (count == 0 || communicator->config.size == 1)) return 0;
  ++open_group.depth;
  auto plan = std::ranges::find(open_group.plans, communicator, &Plan::communicator);
  if (plan == open_group.plans.end()) {
    const int mask = plugin != nullptr ? std::atomic_ref(event_mask).load() : 0;
    plan = open_group.plans.insert(plan, {communicator, {}, mask, IsCapturing()});
  }
  ReportCall(*plan, task);
  plan->tasks.push_back(task);
  return EndGroup(/*launches=*/true);
}

Communicator* Create(int rank, const Config& config) {
  nvtxDomainCreateA("NCCL");
  if (live_communicators++ == 0) LoadPlugin();
  auto* communicator = new Communicator{config, rank};
  cuCtxGetDevice(&communicator->device);
  if (plugin == nullptr) return communicator;
  void* const none = nullptr;
  const int nodes = 1, size = config.size;
  if (version <= 3) Initialize(&communicator->context, &event_mask);
  if (version == 4) Initialize(&communicator->context, &event_mask, none, config.hash, nodes, size, rank, none);
  if (version >= 5) Initialize(&communicator->context, config.hash, &event_mask, none, nodes, size, rank, none);
  return communicator;
}

}  // namespace

void SetTransport(Communicator* communicator, Transport transport) { communicator->config.transport = transport; }

int ncclGetVersion(int* result) { return *result = Version(), 0; }

int ncclCommInitRankConfig(Communicator** made, int /*size*/, UniqueId /*id*/, int rank, Config* config) {
  *made = Create(rank, *config);
  return config->blocking ? 0 : kInProgress;
}

// A nonblocking parent's child appears only later.
int ncclCommSplit(Communicator* parent, int /*color*/, int rank, Communicator** made, Config* config) {
  *made = nullptr;
  parent->finish_split = [=, config = *config] { *made = Create(rank, config); };
  if (parent->config.blocking) std::exchange(parent->finish_split, nullptr)();
  return parent->config.blocking ? 0 : kInProgress;
}

int ncclCommGetAsyncError(Communicator* communicator, int* state) {
  if (communicator->finish_split) std::exchange(communicator->finish_split, nullptr)();
  return *state = 0;
}

// The communicator is never freed.
int ncclCommDestroy(Communicator* communicator) {
  if (plugin != nullptr) plugin->finalize(communicator->context);
  if (--live_communicators > 0 || library == nullptr) return 0;
  dlclose(library);
  library = nullptr;
  plugin = nullptr;
  return 0;
}

int ncclCommCount(Communicator* communicator, int* size) { return *size = communicator->config.size, 0; }
int ncclCommUserRank(Communicator* communicator, int* rank) { return *rank = communicator->rank, 0; }
int ncclCommCuDevice(Communicator* communicator, int* device) { return *device = communicator->device, 0; }

int ncclGroupStart() { return ++open_group.depth, 0; }
int ncclGroupEnd() { return EndGroup(/*launches=*/true); }
int ncclGroupSimulateEnd(void* /*estimate*/) { return EndGroup(/*launches=*/false); }

int ncclAllReduce(const void*, void*, size_t count, int type, int, Communicator* communicator, Stream* stream) {
  return Enqueue(communicator, "AllReduce", count, type, 0, stream);
}

int ncclReduceScatter(const void*, void*, size_t count, int type, int, Communicator* communicator, Stream* stream) {
  return Enqueue(communicator, "ReduceScatter", count, type, 0, stream);
}

int ncclAllGather(const void*, void*, size_t count, int type, Communicator* communicator, Stream* stream) {
  return Enqueue(communicator, "AllGather", count, type, 0, stream);
}

int ncclReduce(const void*, void*, size_t count, int type, int, int root, Communicator* communicator, Stream* stream) {
  return Enqueue(communicator, "Reduce", count, type, root, stream);
}

int ncclBroadcast(const void*, void*, size_t count, int type, int root, Communicator* communicator, Stream* stream) {
  return Enqueue(communicator, "Broadcast", count, type, root, stream);
}

int ncclAlltoAll(const void*, void*, size_t count, int type, Communicator* communicator, Stream* stream) {
  ++open_group.depth;
  for (int peer = 0; peer < communicator->config.size; ++peer) {
    for (const char* function : {"Send", "Recv"}) Enqueue(communicator, function, count, type, peer, stream);
  }
  return EndGroup(/*launches=*/true);
}

int ncclSend(const void*, size_t count, int type, int peer, Communicator* communicator, Stream* stream) {
  return Enqueue(communicator, "Send", count, type, peer, stream);
}

int ncclRecv(void*, size_t count, int type, int peer, Communicator* communicator, Stream* stream) {
  return Enqueue(communicator, "Recv", count, type, peer, stream);
}

int ncclPutSignal(const void*, size_t, int, int, void*, size_t, int, int, unsigned, Communicator*, Stream* stream) {
  Launch({.kind = WorkKind::kCopy, .duration_ns = stream->duration_ns, .stream = kNcclStream});
  return 0;
}

}  // namespace fake
