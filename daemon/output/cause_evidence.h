#pragma once

// Puts the evidence for a cause, and a finding's GPUs, into words.

#include <optional>
#include <string>
#include <vector>

#include "daemon/analysis/detectors/finding.h"

namespace ndtrace {

// Nothing if the measurement is not of counters.
std::optional<std::string> CounterLine(const Measurement& measured);
// One for each of the first few GPUs whose index is known.
std::vector<std::string> GpuLines(const Timeline& timeline, const Finding& finding);

}  // namespace ndtrace
