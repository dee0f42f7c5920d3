#pragma once

#include <string>

#include "daemon/output/render.h"

namespace ndtrace {

// What a report in text begins with: the verdict, the findings, where the time goes, and what limits the report.
// Unless it is to be `full`, it is cut to 40 lines, and ends with the commands that show more.
std::string RenderOverview(const Timeline& timeline, const Report& report, const TextOptions& options);

}  // namespace ndtrace
