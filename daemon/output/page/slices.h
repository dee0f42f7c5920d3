#pragma once

#include "absl/status/statusor.h"
#include "daemon/output/json.h"

namespace ndtrace {

// What the page's timeline draws. capture.js names the fields of its arrays.
absl::StatusOr<Json> TimelineJson(const Timeline& timeline, const Report& report);

}  // namespace ndtrace
