// All that libagent.so exports. No exception may pass these.

#include <exception>

#include "agent/agent.h"
#include "agent/core/journal.h"
#include "agent/nccl/plugin.h"
#include "agent/nvtx/ranges.h"

namespace nccl = ndtrace::nccl;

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

// NCCL takes the newest of these that it knows. Their types are hidden, so each states its own visibility.
#define NDT_NCCL_PLUGIN(version)                                                              \
  [[gnu::visibility("default")]] constinit nccl::PluginV##version ncclProfiler_v##version = { \
      "ndtrace",       nccl::InitializeV##version, nccl::StartEventV##version,                \
      nccl::StopEvent, nccl::RecordEventState,     nccl::Finalize}
NDT_NCCL_PLUGIN(2);
NDT_NCCL_PLUGIN(3);
NDT_NCCL_PLUGIN(4);
NDT_NCCL_PLUGIN(5);

}  // extern "C"
#pragma GCC visibility pop
