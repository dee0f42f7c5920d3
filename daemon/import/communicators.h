#pragma once

// For formats that do not list each communicator's members. Such a communicator has its hash, and its rank and size if
// the file states them. Its size is 0 otherwise.

#include <span>
#include <string>
#include <vector>

#include "daemon/import/trace.h"

namespace ndtrace {

// If some process has no rank, or two have the same, all get theirs from the widest communicator in which all have one.
void TakeRanksFromCommunicators(std::span<RankCalls* const> ranks);

// Once all ranks are numbered: runs each one's `add_calls`, and gives it a place in the communicators where it has
// none. Returns notes for the user.
std::vector<std::string> CompleteCommunicators(std::span<RankCalls* const> ranks);

// From a name that holds NCCL's for the function, as those of its calls and kernels do. Unknown for sends and receives.
pb::Function CollectiveInName(std::string_view name);

}  // namespace ndtrace
