#pragma once

#include <cstdint>
#include <vector>

#include "daemon/store/definitions.h"
#include "daemon/store/process_reader.h"

namespace ndtrace {

// Gives the ledger one row for each operation of each plan, for the kernels of one GPU.
//
// A row from a call has the operation's number, and a row that repeats it has its plan: the two become one. The calls
// that nothing repeats make up a plan for each group call and communicator. That plan has a correlation if one launch
// must be its own, and is left out if there are launches but no telling which. With no launch at all, it keeps
// OPERATION_FROM_CALL, and only its time can tie it to a kernel.
std::vector<Operation> PlanCalls(const Ledger& ledger, const Definitions& definitions, uint32_t device);

}  // namespace ndtrace
