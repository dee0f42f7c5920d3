#pragma once

namespace ndtrace::nccl {

// What NCCL is to find under the name ncclProfiler_v`version`. Null makes it try the version before, which is how it is
// brought to one that the site's own plugin knows too.
const void* PluginFor(int version);

}  // namespace ndtrace::nccl
