#include "daemon/analysis/diff.h"

#include <iostream>

#include "base/status.h"
#include "cli/commands.h"
#include "daemon/output/render.h"

namespace ndtrace {

absl::Status RunDiff(const DiffOptions& options) {
  NDT_ASSIGN_OR_RETURN(const Timeline before, Timeline::Open(options.before, {}));
  NDT_ASSIGN_OR_RETURN(const Timeline after, Timeline::Open(options.after, {}));
  NDT_ASSIGN_OR_RETURN(const Report report_before, Analyse(before));
  NDT_ASSIGN_OR_RETURN(const Report report_after, Analyse(after));
  const Diff diff = Compare({before, report_before}, {after, report_after});
  std::cout << (options.json ? RenderJson(diff) : RenderText(diff));
  return absl::OkStatus();
}

}  // namespace ndtrace
