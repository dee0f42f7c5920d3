#pragma once

#include "daemon/import/importer.h"

namespace ndtrace {

// Has the importer that recognises the file read it. importer.h describes the errors.
absl::StatusOr<Trace> ReadTrace(const TraceInput& input, std::span<const Importer> importers);
absl::StatusOr<Trace> ReadTraceFile(const std::filesystem::path& path, std::span<const Importer> importers);

}  // namespace ndtrace
