#pragma once

// Puts the wrappers between NCCL and its callers, by writing them into the callers' global offset tables.
//
// Libraries that are loaded later are found at the next call of dlsym, which is patched too: whoever loads a library
// then looks something up in it. dlopen itself is left alone, since where it searches depends on who calls it. A caller
// that looks NCCL's functions up with dlsym gets the wrappers from there.

#include "agent/core/loaded_object.h"

namespace ndtrace::nccl {

// Is offered each import of each caller that is not one of NCCL's functions.
using OtherPatch = void (*)(const LoadedObject& caller, const LoadedObject::Import& import);

// Chooses the source of the ledger by NCCL's version and NDTRACE_NCCL_SOURCE. On a job's thread, once.
void BeginPatching(OtherPatch other_patch);

// Looks at the libraries that were loaded since the last time.
void PatchNewLibraries() noexcept;

}  // namespace ndtrace::nccl
