#pragma once

#include <span>
#include <string>
#include <vector>

#include "daemon/import/trace.h"

namespace ndtrace {

// Gives every call a communicator and a sequence number, so that equal numbers on two ranks are one operation as far as
// the traces can tell. Returns what had to be assumed, in words for the report.
std::vector<std::string> NumberCalls(std::span<RankCalls* const> ranks);

}  // namespace ndtrace
