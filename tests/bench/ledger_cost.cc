// ledger-cost LIBAGENT prints the nanoseconds that the watching agent adds to an NCCL operation, for each of many
// batches. It makes the calls that NCCL 2.28 makes for one all-reduce.

#include <dlfcn.h>

#include <chrono>
#include <cstdio>
#include <thread>

#include "agent/nccl/profiler_abi.h"

namespace ndtrace::nccl {
namespace {

constexpr int kBatches = 201;
constexpr int kOperationsInABatch = 500;

// The descriptors are made once, as filling them in is NCCL's work.
class AllReduces {
 public:
  AllReduces(const PluginV5& plugin, void* context) : plugin_(plugin), context_(context) {}

  void Next() {
    void* const group = call_.parent = launch_.parent = Start(group_);
    plugin_.stop_event(operation_.parent = Start(call_));
    for (const int state : {23, 24}) plugin_.record_event_state(group, state, nullptr);
    plugin_.stop_event(Start(launch_));
    operation_.coll.plan = Start(plan_);
    plugin_.stop_event(Start(operation_));
    plugin_.stop_event(operation_.coll.plan);
    plugin_.stop_event(group);
    ++operation_.coll.sequence;
  }

 private:
  void* Start(EventV5& event) {
    void* handle = nullptr;
    plugin_.start_event(context_, &handle, &event);
    return handle;
  }

  const PluginV5& plugin_;
  void* const context_;
  EventV5 group_{.type = kGroupApi};
  EventV5 call_{.type = kCollApi, .coll_api = {"AllReduce", 4096, "ncclBfloat16"}};
  EventV5 launch_{.type = kKernelLaunch};
  EventV5 plan_{.type = kGroup};
  EventV5 operation_{.type = kColl,
                     .coll = {{0, "AllReduce", nullptr, nullptr, 4096, 0, "ncclBfloat16", 2, 16, "RING", "SIMPLE"}}};
};

int Main(const char* path) {
  void* const agent = dlopen(path, RTLD_NOW);
  if (agent == nullptr) return std::fprintf(stderr, "%s\n", dlerror()), 1;
  reinterpret_cast<int (*)()>(dlsym(agent, "InitializeInjection"))();
  const auto& plugin = *static_cast<const PluginV5*>(dlsym(agent, "ncclProfiler_v5"));
  void* context = nullptr;
  int mask = 0;
  plugin.init(&context, 1, &mask, nullptr, 1, 2, 0, nullptr);
  AllReduces operations(plugin, context);
  for (int batch = 0; batch < kBatches; ++batch) {
    const auto began = std::chrono::steady_clock::now();
    for (int i = 0; i < kOperationsInABatch; ++i) operations.Next();
    const std::chrono::duration<double, std::nano> took = std::chrono::steady_clock::now() - began;
    std::printf("%.1f\n", took.count() / kOperationsInABatch);
    std::this_thread::sleep_for(std::chrono::milliseconds(10));  // The ledger's ring must not fill up.
  }
  return 0;
}

}  // namespace
}  // namespace ndtrace::nccl

int main(int argc, char** argv) { return argc == 2 ? ndtrace::nccl::Main(argv[1]) : 2; }
