#pragma once

#include <string>

#include "daemon/analysis/report.h"

namespace ndtrace {

std::string RenderText(const Timeline& timeline, const Report& report);
// `capture`, if not empty, is added under that key.
std::string RenderJson(const Timeline& timeline, const Report& report, const std::string& capture);

}  // namespace ndtrace
