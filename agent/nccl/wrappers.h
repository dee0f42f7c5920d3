#pragma once

// Stand-ins for NCCL's public functions. Each notes the call, and passes it on with its arguments and result unchanged.

#include <span>
#include <string_view>

#include "absl/functional/function_ref.h"

namespace ndtrace::nccl {

struct Wrapper {
  std::string_view name;
  void* wrapper;
  void* original;
};

// Points the wrappers at the library that exports the functions which `find` gives, and returns those that are of use.
// With `all_calls`, they are the ledger's source. Otherwise that is the plugin, and there are only wrappers for what
// this version of NCCL hides from it. Call it once.
std::span<const Wrapper> PrepareWrappers(absl::FunctionRef<void*(std::string_view)> find, int version, bool all_calls);

}  // namespace ndtrace::nccl
