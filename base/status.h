#pragma once

#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

#define NDT_RETURN_IF_ERROR(expression)                                              \
  do {                                                                               \
    if (absl::Status ndt_status = (expression); !ndt_status.ok()) return ndt_status; \
  } while (false)

#define NDT_JOIN_TOKENS(a, b) a##b
#define NDT_JOIN(a, b) NDT_JOIN_TOKENS(a, b)

// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define NDT_ASSIGN_OR_RETURN(target, expression)                                            \
  auto NDT_JOIN(ndt_result, __LINE__) = (expression);                                       \
  if (!NDT_JOIN(ndt_result, __LINE__).ok()) return NDT_JOIN(ndt_result, __LINE__).status(); \
  target = *std::move(NDT_JOIN(ndt_result, __LINE__))
// NOLINTEND(bugprone-macro-parentheses)
