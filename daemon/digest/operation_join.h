#pragma once

#include <span>

#include "daemon/digest/digest.h"
#include "daemon/digest/span_builder.h"
#include "daemon/store/definitions.h"
#include "daemon/store/process_reader.h"

namespace ndtrace {

// Gives each of the digest's communication kernels its operations from the ledger, and counts those for which there is
// no certain answer as unattributed. Returns each attributed kernel's span and group call.
std::vector<std::pair<uint32_t, uint32_t>> JoinOperations(const Ledger& ledger, const Definitions& definitions,
                                                          std::span<const KernelKey> kernels, Digest& digest);

}  // namespace ndtrace
