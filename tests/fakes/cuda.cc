// A fake libcuda.so.1.
#include <cuda.h>
#include <cupti_driver_cbid.h>
#include <dlfcn.h>
#include <semaphore.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

#include "tests/fakes/gpu.h"

namespace fake {
namespace {

struct Node {
  Work work;
  uint64_t id;
  std::function<void()> host_function;  // If set, there is no work.
};

// Never destroyed, since threads may still launch while the process exits.
struct Gpu {
  std::atomic<Tool*> tool = nullptr;
  std::atomic<uint32_t> last_correlation = 0;
  std::mutex mutex;
  std::map<std::pair<uint32_t, uint32_t>, int64_t> stream_free_ns;  // By device and stream.
  std::atomic<bool> capturing = false;
  std::vector<Node> graph;
  uint64_t last_node = uint64_t{1} << 32;
};
Gpu& gpu = *new Gpu;
thread_local uint32_t current_device = 0;
const int device_count = std::getenv("FAKE_CUDA_DEVICES") != nullptr ? std::atoi(std::getenv("FAKE_CUDA_DEVICES")) : 1;

class ScopedCall {
 public:
  explicit ScopedCall(uint32_t id, const char* symbol = nullptr) : call_{id, ++gpu.last_correlation, symbol, NowNs()} {
    if (tool_ != nullptr) tool_->Enter(call_);
  }
  ~ScopedCall() {
    if (tool_ != nullptr) tool_->Exit(call_);
  }

  void Execute(const Work& work, uint64_t node) const {
    std::unique_lock lock(gpu.mutex);
    int64_t& free_ns = gpu.stream_free_ns[{current_device, work.stream}];
    const int64_t start_ns = std::max(free_ns, NowNs());
    const int64_t end_ns = free_ns =
        std::max(start_ns, work.duration_ns) == kNever ? kNever : start_ns + work.duration_ns;
    lock.unlock();
    if (tool_ != nullptr) tool_->Executes({work, start_ns, end_ns, call_.correlation, node, current_device});
  }

  uint64_t MakeNode(uint64_t original, WorkKind kind) const {
    const uint64_t node = ++gpu.last_node;
    if (tool_ != nullptr) tool_->NodeMade(node, original, kind);
    return node;
  }

 private:
  Tool* const tool_ = gpu.tool;
  Call call_;
};

void RunOnCallbackThread(const std::function<void()>& function) {
  static std::mutex mutex;
  static sem_t posted, finished;
  static const std::function<void()>* next = nullptr;
  const std::lock_guard lock(mutex);
  if (next == nullptr) {
    sem_init(&posted, 0, 0);
    sem_init(&finished, 0, 0);
    std::thread([] {
      for (; sem_wait(&posted) == 0; sem_post(&finished)) (*next)();
    }).detach();
  }
  next = &function;
  sem_post(&posted);
  sem_wait(&finished);
}

}  // namespace

void AttachTool(Tool* tool) { gpu.tool = tool; }

int64_t NowNs() { return std::chrono::system_clock::now().time_since_epoch() / std::chrono::nanoseconds(1); }

void SetDevice(int device) { current_device = device; }

void Launch(const Work& work) {
  const bool is_kernel = work.kind == WorkKind::kKernel;
  const uint32_t kernel_id = work.name.find("nccl") == std::string::npos ? CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel
                                                                         : CUPTI_DRIVER_TRACE_CBID_cuLaunchKernelEx;
  const uint32_t memory_id = work.kind == WorkKind::kCopy ? CUPTI_DRIVER_TRACE_CBID_cuMemcpyHtoDAsync_v2
                                                          : CUPTI_DRIVER_TRACE_CBID_cuMemsetD8Async;
  const ScopedCall call(is_kernel ? kernel_id : memory_id, is_kernel ? work.name.c_str() : nullptr);
  if (gpu.capturing) {
    gpu.graph.push_back({work, call.MakeNode(0, work.kind)});
  } else {
    call.Execute(work, 0);
  }
}

void CopyToHost(const std::string& until_file) {
  const ScopedCall call(CUPTI_DRIVER_TRACE_CBID_cuMemcpyDtoHAsync_v2);
  while (access(until_file.c_str(), F_OK) != 0) std::this_thread::sleep_for(std::chrono::milliseconds(2));
  call.Execute({WorkKind::kCopy}, 0);
}

void Synchronize() {
  const ScopedCall call(CUPTI_DRIVER_TRACE_CBID_cuCtxSynchronize);
  int64_t idle_ns = 0;
  {
    const std::lock_guard lock(gpu.mutex);
    for (const auto& [stream, free_ns] : gpu.stream_free_ns) {
      if (free_ns != kNever) idle_ns = std::max(idle_ns, free_ns);
    }
  }
  std::this_thread::sleep_for(std::chrono::nanoseconds(idle_ns - NowNs()));
}

void LaunchHostFunction(const std::function<void()>& function) {
  if (gpu.capturing) {
    gpu.graph.push_back({.host_function = function});
  } else {
    RunOnCallbackThread(function);
  }
}

void BeginCapture() {
  const ScopedCall call(CUPTI_DRIVER_TRACE_CBID_cuStreamBeginCapture_v2);
  gpu.graph.clear();
  gpu.capturing = true;
}

bool IsCapturing() { return gpu.capturing; }

void EndCaptureAndInstantiate() {
  gpu.capturing = false;
  const ScopedCall call(CUPTI_DRIVER_TRACE_CBID_cuGraphInstantiateWithFlags);
  for (Node& node : gpu.graph) {
    if (!node.host_function) node.id = call.MakeNode(node.id, node.work.kind);
  }
}

void ReplayGraph() {
  const ScopedCall call(CUPTI_DRIVER_TRACE_CBID_cuGraphLaunch);
  for (const Node& node : gpu.graph) {
    if (node.host_function) {
      RunOnCallbackThread(node.host_function);
    } else {
      call.Execute(node.work, node.id);
    }
  }
}

}  // namespace fake

CUresult cuInit(unsigned int /*flags*/) {
  const char* path = std::getenv("CUDA_INJECTION64_PATH");
  if (path == nullptr) return CUDA_SUCCESS;
  void* library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  void* initialize = library != nullptr ? dlsym(library, "InitializeInjection") : nullptr;
  if (initialize == nullptr) {
    std::fprintf(stderr, "fake cuInit: %s\n", dlerror());
    return CUDA_ERROR_SHARED_OBJECT_INIT_FAILED;
  }
  reinterpret_cast<int (*)()>(initialize)();
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) {
  *device = fake::current_device;
  return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream /*stream*/, CUstreamCaptureStatus* status) {
  *status = fake::IsCapturing() ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  const fake::ScopedCall call(CUPTI_DRIVER_TRACE_CBID_cuDeviceGetCount);
  *count = fake::device_count;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return ordinal < fake::device_count ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetUuid_v2(CUuuid* uuid, CUdevice device) {
  for (int i = 0; i < sizeof(uuid->bytes); ++i) uuid->bytes[i] = static_cast<char>(0x11 * i + device);
  return device < fake::device_count ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetName(char* name, int size, CUdevice device) {
  std::snprintf(name, size, "Simulated GPU");
  return device < fake::device_count ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDriverGetVersion(int* version) {
  *version = 13000;
  return CUDA_SUCCESS;
}
