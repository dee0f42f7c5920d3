#pragma once

#include <span>

#include "daemon/store/definitions.h"
#include "daemon/store/process_reader.h"
#include "daemon/timeline/digest.h"
#include "daemon/timeline/span_builder.h"

namespace ndtrace {

// Gives each of the digest's communication kernels its operations from the ledger, and counts those for which there is
// no certain answer as unattributed.
void JoinOperations(const Ledger& ledger, const Definitions& definitions, std::span<const KernelKey> kernels,
                    Digest& digest);

}  // namespace ndtrace
