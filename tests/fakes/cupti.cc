// A fake libcupti.so.13 with the real one's rules: one subscriber, a buffer for each thread, buffers held back until
// all their work has ended, zero times for what a forced flush finds unfinished, and no flush during a blocking copy.
// cuptiFinalize ends the process if work is in flight or a thread is in a blocking copy, and so does a later
// replay of a graph that it has seen.
//
//   FAKE_CUPTI_FAIL=FUNCTION  that function fails; for cuptiSubscribe, as if another profiler had subscribed
//   FAKE_CUPTI_WAIT=FILE      cuptiSubscribe waits until it exists, as setting CUPTI up waits for a blocking copy
//   FAKE_CUPTI_TICKS=1        the clock counts twice a nanosecond from another epoch, as after torch.profiler has run
//   FAKE_CUPTI_VERSION=N      what cuptiGetVersion says
//   FAKE_CUPTI_DROP=N         every Nth kernel's record is dropped, and counted
//   FAKE_CUPTI_FORGET=N       the same, and not counted
#include <cupti.h>
#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <list>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include "tests/fakes/gpu.h"

namespace fake {
namespace {

#if CUPTI_API_VERSION >= 130000
using KernelRecord = CUpti_ActivityKernel10;
#else
using KernelRecord = CUpti_ActivityKernel9;
#endif

// Records differ in size in the real buffers too; only cuptiActivityGetNextRecord may step through them.
size_t RecordBytes(CUpti_ActivityKind kind) {
  return kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL ? sizeof(KernelRecord) : 128;
}

const char* DriverFunctionName(uint32_t id) {
#define NAME(function)                     \
  case CUPTI_DRIVER_TRACE_CBID_##function: \
    return #function
  switch (id) {
    NAME(cuLaunchKernel);
    NAME(cuLaunchKernelEx);
    NAME(cuGraphLaunch);
    NAME(cuMemcpyHtoDAsync_v2);
    NAME(cuMemcpyDtoHAsync_v2);
    NAME(cuMemsetD8Async);
    NAME(cuCtxSynchronize);
    NAME(cuStreamBeginCapture_v2);
    NAME(cuGraphInstantiateWithFlags);
    default:
      return id < CUPTI_DRIVER_TRACE_CBID_SIZE ? "cuOther" : nullptr;
  }
#undef NAME
}

bool Fails(std::string_view function) {
  static const char* const failing = std::getenv("FAKE_CUPTI_FAIL");
  return failing != nullptr && function == failing;
}

int Setting(const char* variable, int otherwise) {
  const char* text = std::getenv(variable);
  return text != nullptr ? std::atoi(text) : otherwise;
}

// A tool's own clock is taken to count twice a nanosecond too.
std::atomic<bool> ticks = Setting("FAKE_CUPTI_TICKS", 0) != 0;

uint64_t ToCuptiClock(int64_t ns) {
  constexpr int64_t kTickEpochNs = 1'700'000'000'000'000'000;
  return ticks ? 2 * (ns - kTickEpochNs) : ns;
}

struct Buffer {
  struct Times {
    int64_t end_ns;
    uint8_t* start_and_end;
  };

  uint8_t* data = nullptr;
  size_t size = 0;
  size_t used = 0;
  pid_t thread = 0;  // 0 once it is full.
  int64_t complete_ns = 0;
  std::vector<Times> times;
};

enum class Delivery { kFull, kComplete, kForced };

class Cupti final : public Tool {
 public:
  Cupti() { AttachTool(this); }

  void Enter(Call& call) override {
    if (call.id == CUPTI_DRIVER_TRACE_CBID_cuGraphLaunch) {
      if (graph_is_broken) _exit(134);
      if (attached) saw_graph = true;
    }
    CallBack(call, CUPTI_API_ENTER);
    launching += call.id == CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel;
    copying += call.id == CUPTI_DRIVER_TRACE_CBID_cuMemcpyDtoHAsync_v2;
  }

  void Exit(Call& call) override {
    launching -= call.id == CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel;
    copying -= call.id == CUPTI_DRIVER_TRACE_CBID_cuMemcpyDtoHAsync_v2;
    CallBack(call, CUPTI_API_EXIT);
    const uint32_t thread = thread_ids == CUPTI_ACTIVITY_THREAD_ID_TYPE_SYSTEM ? gettid() : pthread_self();
    const CUpti_ActivityAPI api{
        .kind = CUPTI_ACTIVITY_KIND_DRIVER, .cbid = call.id, .threadId = thread, .correlationId = call.correlation};
    Append(api, call.start_ns, NowNs());
    if (call.id != CUPTI_DRIVER_TRACE_CBID_cuCtxSynchronize) return;
    const CUpti_ActivitySynchronization wait{.kind = CUPTI_ACTIVITY_KIND_SYNCHRONIZATION,
                                             .type = CUPTI_ACTIVITY_SYNCHRONIZATION_TYPE_CONTEXT_SYNCHRONIZE,
                                             .correlationId = call.correlation};
    Append(wait, call.start_ns, NowNs());
  }

  void Executes(const Execution& execution) override {
    if (execution.end_ns > busy_until_ns) busy_until_ns = execution.end_ns;
    const auto append = [&](auto record) {
      record.streamId = execution.work.stream;
      record.deviceId = execution.device;
      record.contextId = 1;
      record.correlationId = execution.correlation;
      record.graphNodeId = execution.graph_node;
      record.graphId = execution.graph_node >> 32;
      Append(record, execution.start_ns, execution.end_ns);
    };
    constexpr uint64_t kBytes = 4096;
    switch (execution.work.kind) {
      case WorkKind::kKernel:
        return append(KernelRecord{.kind = CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL,
                                   .gridX = 4,
                                   .gridY = 2,
                                   .gridZ = 1,
                                   .name = Intern(execution.work.name)});
      case WorkKind::kCopy:
        return append(CUpti_ActivityMemcpy5{
            .kind = CUPTI_ACTIVITY_KIND_MEMCPY, .copyKind = CUPTI_ACTIVITY_MEMCPY_KIND_HTOD, .bytes = kBytes});
      case WorkKind::kMemset:
        return append(CUpti_ActivityMemset4{.kind = CUPTI_ACTIVITY_KIND_MEMSET, .bytes = kBytes});
    }
  }

  // A node's handle is its id.
  void NodeMade(uint64_t node, uint64_t original, WorkKind kind) override {
    constexpr std::array kTypes{CU_GRAPH_NODE_TYPE_KERNEL, CU_GRAPH_NODE_TYPE_MEMCPY, CU_GRAPH_NODE_TYPE_MEMSET};
    CUpti_GraphData graph{.node = reinterpret_cast<CUgraphNode>(node), .nodeType = kTypes[static_cast<int>(kind)]};
    const CUpti_ResourceData resource{.resourceDescriptor = &graph};
    CallBack(CUPTI_CB_DOMAIN_RESOURCE, CUPTI_CBID_RESOURCE_GRAPHNODE_CREATED, &resource);
    graph.originalNode = reinterpret_cast<CUgraphNode>(original);
    if (original != 0) CallBack(CUPTI_CB_DOMAIN_RESOURCE, CUPTI_CBID_RESOURCE_GRAPHNODE_CLONED, &resource);
  }

  void Deliver(Delivery delivery) {
    const std::lock_guard delivering(delivery_mutex_);
    std::list<Buffer> ready;
    const int64_t now_ns = NowNs();
    {
      const std::lock_guard lock(mutex);
      for (auto next = buffers_.begin(); next != buffers_.end();) {
        const auto buffer = next++;
        const bool wanted = delivery == Delivery::kComplete || buffer->thread == 0;
        if (delivery == Delivery::kForced || (wanted && buffer->complete_ns <= now_ns)) {
          ready.splice(ready.end(), buffers_, buffer);
        }
      }
    }
    for (const Buffer& buffer : ready) {
      for (const Buffer::Times& times : buffer.times) {
        if (times.end_ns > now_ns) std::memset(times.start_and_end, 0, 2 * sizeof(uint64_t));
      }
      complete.load()(nullptr, 0, buffer.data, buffer.size, buffer.used);
    }
  }

  std::atomic<CUpti_BuffersCallbackRequestFunc> request = nullptr;
  std::atomic<CUpti_BuffersCallbackCompleteFunc> complete = nullptr;
  std::atomic<CUpti_ActivityThreadIdType> thread_ids = CUPTI_ACTIVITY_THREAD_ID_TYPE_DEFAULT;
  std::atomic<size_t> dropped = 0;
  std::atomic<int> launching = 0;
  std::atomic<int> copying = 0;
  std::atomic<int64_t> busy_until_ns = 0;
  std::atomic<bool> attached = false;
  std::atomic<bool> saw_graph = false;
  std::atomic<bool> graph_is_broken = false;

  std::mutex mutex;  // Guards the fields below.
  CUpti_CallbackFunc callback = nullptr;
  void* user_data = nullptr;
  std::set<std::pair<CUpti_CallbackDomain, CUpti_CallbackId>> callbacks;
  std::set<CUpti_ActivityKind> kinds;

 private:
  const char* Intern(const std::string& name) {
    const std::lock_guard lock(mutex);
    return names_.insert(name).first->c_str();
  }

  // As with the real one, a callback may still run after cuptiUnsubscribe has returned.
  void CallBack(CUpti_CallbackDomain domain, CUpti_CallbackId id, const void* data) {
    std::unique_lock lock(mutex);
    if (!callbacks.contains({domain, id})) return;
    const CUpti_CallbackFunc function = callback;
    void* const argument = user_data;
    lock.unlock();
    function(argument, domain, id, data);
  }

  void CallBack(Call& call, CUpti_ApiCallbackSite site) {
    CUresult result = CUDA_SUCCESS;
    CUdevice device = 0;
    cuCtxGetDevice(&device);
    const CUpti_CallbackData data{.callbackSite = site,
                                  .functionName = DriverFunctionName(call.id),
                                  .functionReturnValue = site == CUPTI_API_EXIT ? &result : nullptr,
                                  .symbolName = call.symbol,
                                  .context = reinterpret_cast<CUcontext>(uintptr_t{1} + device),
                                  .contextUid = 1,
                                  .correlationData = &call.tool_data,
                                  .correlationId = call.correlation};
    CallBack(CUPTI_CB_DOMAIN_DRIVER_API, call.id, &data);
  }

  template <typename Record>
  void Append(Record record, int64_t start_ns, int64_t end_ns) {
    const std::lock_guard lock(mutex);
    if (!kinds.contains(record.kind)) return;
    if (record.kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) {
      const bool drop = ++kernels_ % drop_every_ == 0;
      dropped += drop;
      if (drop || kernels_ % forget_every_ == 0) return;
    }
    Buffer* buffer = BufferWithRoom(RecordBytes(record.kind));
    if (buffer == nullptr) {
      ++dropped;
      return;
    }
    if (end_ns != kNever) {
      record.start = ToCuptiClock(start_ns);
      record.end = ToCuptiClock(end_ns);
    }
    uint8_t* place = buffer->data + buffer->used;
    std::memset(place, 0, RecordBytes(record.kind));
    std::memcpy(place, &record, sizeof(record));
    buffer->used += RecordBytes(record.kind);
    buffer->times.push_back({end_ns, place + offsetof(Record, start)});
    buffer->complete_ns = std::max(buffer->complete_ns, end_ns);
  }

  Buffer* BufferWithRoom(size_t bytes) {
    static thread_local const pid_t thread = gettid();
    const auto own = std::find_if(buffers_.rbegin(), buffers_.rend(), [](auto& b) { return b.thread == thread; });
    if (own != buffers_.rend()) {
      if (own->used + bytes <= own->size) return &*own;
      own->thread = 0;
    }
    Buffer fresh{.thread = thread};
    size_t max_records = 0;
    if (request != nullptr) request.load()(&fresh.data, &fresh.size, &max_records);
    return fresh.data == nullptr || fresh.size < bytes ? nullptr : &buffers_.emplace_back(std::move(fresh));
  }

  const int drop_every_ = Setting("FAKE_CUPTI_DROP", INT32_MAX);
  const int forget_every_ = Setting("FAKE_CUPTI_FORGET", INT32_MAX);
  int kernels_ = 0;
  std::list<Buffer> buffers_;
  std::set<std::string> names_;
  std::mutex delivery_mutex_;  // Taken before `mutex`, so that a flush returns after the deliveries under way.
};

std::atomic<int> calls = 0;

// The real library's exit handlers leave it unfit to be called.
std::atomic<bool> torn_down = false;
[[maybe_unused]] const int exit_handler = std::atexit([] { torn_down = true; });

Cupti& Instance() {
  static Cupti& cupti = *new Cupti;
  return cupti;
}

// The body of an entry point: `change` runs under the lock unless the function is set to fail.
template <typename Change>
CUptiResult Entry(const char* function, Change change) {
  ++calls;
  if (Fails(function)) return CUPTI_ERROR_NOT_INITIALIZED;
  const std::lock_guard lock(Instance().mutex);
  Instance().attached = true;
  change(Instance());
  return CUPTI_SUCCESS;
}

}  // namespace
}  // namespace fake

using fake::Cupti;
using fake::Entry;

// "untouched" before the first call of CUPTI, then "idle", "in-use" or "detached".
extern "C" const char* FakeCuptiState() {
  if (fake::calls == 0) return "untouched";
  Cupti& cupti = fake::Instance();
  const std::lock_guard lock(cupti.mutex);
  if (!cupti.attached) return "detached";
  return cupti.callback == nullptr && cupti.kinds.empty() ? "idle" : "in-use";
}

// Returns once a tool has the callbacks of blocking copies on.
extern "C" const char* FakeCuptiAwaitCallbacks() {
  Cupti& cupti = fake::Instance();
  for (;; std::this_thread::sleep_for(std::chrono::milliseconds(1))) {
    const std::lock_guard lock(cupti.mutex);
    if (cupti.callbacks.contains({CUPTI_CB_DOMAIN_DRIVER_API, CUPTI_DRIVER_TRACE_CBID_cuMemcpyDtoHAsync_v2})) return "";
  }
}

CUptiResult cuptiGetVersion(uint32_t* version) {
  return Entry(__func__, [&](Cupti&) { *version = fake::Setting("FAKE_CUPTI_VERSION", CUPTI_API_VERSION); });
}

CUptiResult cuptiGetResultString(CUptiResult result, const char** text) {
  *text = result == CUPTI_ERROR_NOT_INITIALIZED ? "CUPTI_ERROR_NOT_INITIALIZED" : "CUPTI_ERROR_OTHER";
  if (result == CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED)
    *text = "CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED";
  return CUPTI_SUCCESS;
}

CUptiResult cuptiGetTimestamp(uint64_t* timestamp) {
  ++fake::calls;
  *timestamp = fake::ToCuptiClock(fake::NowNs());
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityRegisterTimestampCallback(CUpti_TimestampCallbackFunc /*clock*/) {
  return Entry(__func__, [](Cupti&) { fake::ticks = true; });
}

CUptiResult cuptiSubscribe(CUpti_SubscriberHandle* subscriber, CUpti_CallbackFunc callback, void* user_data) {
  for (const char* file = std::getenv("FAKE_CUPTI_WAIT"); file != nullptr && access(file, F_OK) != 0;)
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  bool granted = false;
  Entry(__func__, [&](Cupti& cupti) {
    granted = cupti.callback == nullptr;
    if (!granted) return;
    cupti.callback = callback;
    cupti.user_data = user_data;
    *subscriber = reinterpret_cast<CUpti_SubscriberHandle>(&cupti);
  });
  return granted ? CUPTI_SUCCESS : CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED;
}

CUptiResult cuptiUnsubscribe(CUpti_SubscriberHandle subscriber) {
  if (subscriber == nullptr) return CUPTI_ERROR_INVALID_PARAMETER;
  return Entry(__func__, [](Cupti& cupti) {
    cupti.callback = nullptr;
    cupti.callbacks.clear();
  });
}

CUptiResult cuptiFinalize() {
  return Entry(__func__, [](Cupti& cupti) {
    if (cupti.busy_until_ns > fake::NowNs() || cupti.copying > 0) _exit(139);
    cupti.callback = nullptr;
    cupti.callbacks.clear();
    cupti.kinds.clear();
    cupti.attached = false;
    if (cupti.saw_graph) cupti.graph_is_broken = true;
  });
}

CUptiResult cuptiEnableCallback(uint32_t enable, CUpti_SubscriberHandle subscriber, CUpti_CallbackDomain domain,
                                CUpti_CallbackId id) {
  if (subscriber == nullptr) return CUPTI_ERROR_INVALID_PARAMETER;
  return Entry(__func__, [&](Cupti& cupti) {
    cupti.callbacks.erase({domain, id});
    if (enable != 0 && cupti.callback != nullptr) cupti.callbacks.insert({domain, id});
  });
}

CUptiResult cuptiGetCallbackName(CUpti_CallbackDomain domain, uint32_t id, const char** name) {
  *name = domain == CUPTI_CB_DOMAIN_DRIVER_API ? fake::DriverFunctionName(id) : nullptr;
  return *name != nullptr ? CUPTI_SUCCESS : CUPTI_ERROR_INVALID_PARAMETER;
}

CUptiResult cuptiGetGraphNodeId(CUgraphNode node, uint64_t* id) {
  *id = reinterpret_cast<uint64_t>(node);
  return node != nullptr ? CUPTI_SUCCESS : CUPTI_ERROR_INVALID_PARAMETER;
}

CUptiResult cuptiActivityRegisterCallbacks(CUpti_BuffersCallbackRequestFunc request,
                                           CUpti_BuffersCallbackCompleteFunc complete) {
  return Entry(__func__, [&](Cupti& cupti) {
    cupti.complete = complete;
    if (cupti.request.exchange(request) != nullptr) return;
    std::thread([&cupti] {
      for (;; std::this_thread::sleep_for(std::chrono::milliseconds(5))) cupti.Deliver(fake::Delivery::kFull);
    }).detach();
  });
}

CUptiResult cuptiActivityEnable(CUpti_ActivityKind kind) {
  return Entry(__func__, [&](Cupti& cupti) {
    // The real one does so only now and then. Without callbacks, a tool has no way to avoid it.
    if (cupti.launching > 0 && !cupti.callbacks.empty()) _exit(139);
    cupti.kinds.insert(kind);
  });
}

CUptiResult cuptiActivityDisable(CUpti_ActivityKind kind) {
  return Entry(__func__, [&](Cupti& cupti) { cupti.kinds.erase(kind); });
}

CUptiResult cuptiActivityFlushAll(uint32_t flags) {
  ++fake::calls;
  if (fake::torn_down) _exit(139);
  while (fake::Instance().copying > 0) std::this_thread::sleep_for(std::chrono::milliseconds(2));
  const bool forced = (flags & CUPTI_ACTIVITY_FLAG_FLUSH_FORCED) != 0;
  fake::Instance().Deliver(forced ? fake::Delivery::kForced : fake::Delivery::kComplete);
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityGetNextRecord(uint8_t* buffer, size_t valid_bytes, CUpti_Activity** record) {
  uint8_t* next =
      *record == nullptr ? buffer : reinterpret_cast<uint8_t*>(*record) + fake::RecordBytes((*record)->kind);
  if (next >= buffer + valid_bytes) return CUPTI_ERROR_MAX_LIMIT_REACHED;
  *record = reinterpret_cast<CUpti_Activity*>(next);
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityGetNumDroppedRecords(CUcontext /*context*/, uint32_t /*stream*/, size_t* dropped) {
  *dropped = fake::Instance().dropped.exchange(0);
  return CUPTI_SUCCESS;
}

CUptiResult cuptiGetThreadIdType(CUpti_ActivityThreadIdType* type) {
  return Entry(__func__, [&](Cupti& cupti) { *type = cupti.thread_ids; });
}

CUptiResult cuptiSetThreadIdType(CUpti_ActivityThreadIdType type) {
  return Entry(__func__, [&](Cupti& cupti) { cupti.thread_ids = type; });
}
