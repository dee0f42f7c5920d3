#pragma once

// The functions behind ncclProfiler_v2 to ncclProfiler_v5. They always succeed: NCCL 2.28 keeps a plugin whose init
// failed.

#include "agent/nccl/profiler_abi.h"

namespace ndtrace::nccl {

InitV2 InitializeV2, InitializeV3;
InitV4 InitializeV4;
InitV5 InitializeV5;
Result StartEventV2(void* context, void** handle, EventV2* event);
Result StartEventV3(void* context, void** handle, EventV3* event);
Result StartEventV4(void* context, void** handle, EventV4* event);
Result StartEventV5(void* context, void** handle, EventV5* event);
Result StopEvent(void* handle);
Result RecordEventState(void* handle, int state, void* arguments);
Result Finalize(void* context);

}  // namespace ndtrace::nccl
