#pragma once

#include <string>

#include "daemon/analysis/diff.h"
#include "daemon/analysis/report.h"

namespace ndtrace {

std::string RenderText(const Timeline& timeline, const Report& report);
// `capture`, if not empty, is added under that key.
std::string RenderJson(const Timeline& timeline, const Report& report, const std::string& capture);

std::string RenderText(const Diff& diff);
std::string RenderJson(const Diff& diff);

}  // namespace ndtrace
