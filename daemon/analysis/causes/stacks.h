#pragma once

#include "daemon/analysis/causes/causes.h"

namespace ndtrace {

// Gives each `slow_host` its stack, and the causes `garbage_collection` and `data_loading`.
void AddCausesFromStacks(const CauseInput& input, Detections& found);

}  // namespace ndtrace
