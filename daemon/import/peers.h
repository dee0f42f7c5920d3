#pragma once

#include <span>
#include <string>
#include <vector>

#include "daemon/import/trace.h"

namespace ndtrace {

// Gives each call that has a `stated_peer` its peer in the communicator. Some versions of PyTorch state a global rank
// there, and others a rank within the process group, so the reading that fits all ranks' calls is taken.
// Returns notes for the user.
std::vector<std::string> ResolvePeers(std::span<RankCalls* const> ranks);

}  // namespace ndtrace
