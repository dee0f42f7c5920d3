#pragma once

#include <string>

#include "daemon/analysis/hang/hang.h"

namespace ndtrace {

std::string RenderText(const Hang& hang);
// `capture`, if not empty, is added under that key.
std::string RenderJson(const Hang& hang, const std::string& capture);

}  // namespace ndtrace
