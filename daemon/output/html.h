#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "daemon/analysis/report.h"

namespace ndtrace {

// One page that needs no network. Its size is bounded but for a few hundred bytes a rank.
absl::StatusOr<std::string> RenderHtml(const Timeline& timeline, const Report& report);

}  // namespace ndtrace
