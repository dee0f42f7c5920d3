#pragma once

#include <filesystem>
#include <string_view>

#include "absl/status/statusor.h"
#include "daemon/import/chrome_json.h"
#include "daemon/import/trace.h"

namespace ndtrace {

// Reads a Kineto or ndtimeline trace. Errors are as for ReadChromeJson. The file's name may give the rank and host.
absl::StatusOr<Trace> ParseTrace(const ByteSource& source, std::string_view file_name);
absl::StatusOr<Trace> ParseTrace(std::string_view json, std::string_view file_name);

// The file may be gzipped, whatever its name.
absl::StatusOr<Trace> ParseTraceFile(const std::filesystem::path& path);

}  // namespace ndtrace
