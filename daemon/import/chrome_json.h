#pragma once

// Splits a trace in Chrome's JSON format into its events, holding no more of it than the largest one.

#include <cstddef>
#include <functional>
#include <string_view>

#include "absl/status/statusor.h"
#include "daemon/import/json.h"

namespace ndtrace {

// Fills some of a buffer and says how much; 0 at the end.
using ByteSource = std::function<absl::StatusOr<size_t>(char* buffer, size_t size)>;

struct ChromeJsonSink {
  std::function<absl::Status(const JsonObject& event)> event;
  // The top-level members other than traceEvents, in an object of one member each.
  std::function<void(const JsonObject& member)> member;
};

// Reads {"traceEvents": [...], ...} or a bare array. Messages are predicates, to follow the file's name. The codes:
//
//   InvalidArgument     It is something else.
//   OutOfRange          It is cut off.
//   DataLoss            It has a traceEvents member, or events, and is malformed.
//   ResourceExhausted   It is past a limit.
absl::Status ReadChromeJson(const ByteSource& source, const ChromeJsonSink& sink);

absl::Status TraceTooLarge();

}  // namespace ndtrace
