#pragma once

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"

namespace ndtrace {

// A recording's length as users type it: "500ms", "30s", "1h30m".
absl::StatusOr<int64_t> ParseDurationNs(const std::string& text);

}  // namespace ndtrace
