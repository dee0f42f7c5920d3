#pragma once

// Splits a trace in Chrome's JSON format into its events, holding no more of it than the largest one.

#include <cstddef>
#include <functional>

#include "absl/status/statusor.h"
#include "daemon/import/json/json.h"

namespace ndtrace {

// Reads up to `size` bytes into the buffer and returns their number, which is 0 at the end of the input.
using ByteSource = std::function<absl::StatusOr<size_t>(char* buffer, size_t size)>;

struct ChromeJsonSink {
  std::function<absl::Status(const JsonObject& event)> event;
  // The top-level members other than traceEvents, in an object of one member each.
  std::function<void(const JsonObject& member)> member;
};

// Reads {"traceEvents": [...], ...} or a bare array. importer.h describes the errors.
absl::Status ReadChromeJson(const ByteSource& source, const ChromeJsonSink& sink);

}  // namespace ndtrace
