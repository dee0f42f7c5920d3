#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "daemon/analysis/diff.h"
#include "daemon/analysis/report.h"

namespace ndtrace {

// Returns one page that needs no network. Apart from a few hundred bytes a rank, its size is bounded.
absl::StatusOr<std::string> RenderHtml(const Timeline& timeline, const Report& report);
// The same for two captures, side by side.
absl::StatusOr<std::string> RenderHtml(const Diff& diff, const Analysed& before, const Analysed& after);

}  // namespace ndtrace
