#pragma once

namespace ndtrace::nvtx {

// Fills the function table of one copy of NVTX; each library of the job has its own. Returns whether it could.
bool Attach(const void* (*get_export_table)(unsigned id));

}  // namespace ndtrace::nvtx
