#pragma once

// What the user should do about a finding, in a sentence.

#include <string>

#include "daemon/analysis/detectors/finding.h"
#include "daemon/analysis/hang/hang.h"

namespace ndtrace {

std::string NextAction(const Finding& finding);
std::string NextAction(const Hang& hang, const HangFinding& finding);

}  // namespace ndtrace
