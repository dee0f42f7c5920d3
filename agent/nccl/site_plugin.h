#pragma once

// NCCL has one slot for a profiler plugin, and a site may use it already. The agent takes the slot and opens the site's
// plugin itself.

#include <string>

namespace ndtrace::nccl {

// Points NCCL at the library `agent`, unless the site has turned plugins off. The site's choice moves to
// NDTRACE_NCCL_PLUGIN, where child processes find it too. On a job's thread, before NCCL reads its variable.
void TakePluginSlot(const std::string& agent);

// Whether NCCL would have found another plugin. The first call opens it, on the thread on which NCCL would have.
bool HasSitePlugin();

// Whether this thread is opening that plugin now. It may be the agent itself under another name.
bool IsOpeningSitePlugin();

// Its ncclProfiler_v`version`, or null.
const void* SitePlugin(int version);

}  // namespace ndtrace::nccl
