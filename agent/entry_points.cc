// All that libagent.so exports. No exception may pass these.

#include <exception>

#include "agent/agent.h"
#include "agent/core/journal.h"
#include "agent/nccl/plugin.h"
#include "agent/nvtx/ranges.h"

namespace {

using AnyFunction = void();

AnyFunction* ResolvePlugin(int version) {
  try {
    return reinterpret_cast<AnyFunction*>(const_cast<void*>(ndtrace::nccl::PluginFor(version)));
  } catch (const std::exception&) {
    return nullptr;
  }
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

// Called by the CUDA driver, from cuInit.
int InitializeInjection() {
  try {
    ndtrace::StartAgent();
  } catch (const std::exception&) {
    ndtrace::journal.failed = true;
  }
  return 1;
}

// Called by each copy of NVTX, at its first use.
int InitializeInjectionNvtx2(const void* (*get_export_table)(unsigned id)) {
  return !ndtrace::AgentDisabled() && ndtrace::nvtx::Attach(get_export_table);
}

// NCCL takes the newest of these that it knows and finds. It wants data, but they are indirect functions, so that dlsym
// asks the agent each time what to return.
// NOLINTBEGIN(bugprone-macro-parentheses)
#define NDT_NCCL_PLUGIN(version)                                            \
  AnyFunction* ResolvePluginV##version() { return ResolvePlugin(version); } \
  [[gnu::ifunc("ResolvePluginV" #version)]] void ncclProfiler_v##version()
// NOLINTEND(bugprone-macro-parentheses)
NDT_NCCL_PLUGIN(1);
NDT_NCCL_PLUGIN(2);
NDT_NCCL_PLUGIN(3);
NDT_NCCL_PLUGIN(4);
NDT_NCCL_PLUGIN(5);
NDT_NCCL_PLUGIN(6);

}  // extern "C"
#pragma GCC visibility pop
