#pragma once

#include <cupti.h>

#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace ndtrace::cupti {

#define NDT_CUPTI_FUNCTIONS(X) \
  X(GetVersion)                \
  X(GetResultString)           \
  X(GetTimestamp)              \
  X(Finalize)                  \
  X(Subscribe)                 \
  X(Unsubscribe)               \
  X(EnableCallback)            \
  X(GetCallbackName)           \
  X(GetGraphNodeId)            \
  X(GetThreadIdType)           \
  X(SetThreadIdType)           \
  X(ActivityRegisterCallbacks) \
  X(ActivityEnable)            \
  X(ActivityDisable)           \
  X(ActivityFlushAll)          \
  X(ActivityGetNextRecord)     \
  X(ActivityGetNumDroppedRecords)

// The table through which the agent makes all its CUPTI calls.
struct Api {
// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define NDT_DECLARE(name) decltype(&cupti##name) name = nullptr;
  NDT_CUPTI_FUNCTIONS(NDT_DECLARE)
#undef NDT_DECLARE

  uint32_t version = 0;

  absl::Status Check(CUptiResult result, const char* what) const;
};

struct SearchPath {
  std::string library;  // NDTRACE_CUPTI
  std::string toolkit;  // CUDA_HOME
};

// Opens the copy of CUPTI that the process has loaded, since two copies cannot work side by side, or else looks for
// one. It is never closed.
absl::StatusOr<Api> OpenApi(const SearchPath& search);

}  // namespace ndtrace::cupti
