#pragma once

// What an agent would have recorded of a simulated job.

#include <cstdint>
#include <filesystem>
#include <vector>

#include "absl/status/status.h"
#include "daemon/digest/digest.h"
#include "proto/records.h"
#include "tests/sim/job.h"

namespace ndtrace::sim {

// The rank's process, communicators, threads and kernel names. A communicator's id is 1 + its Role.
pb::Meta DefinitionsOf(const Job& job, int rank);

struct HostOperation {
  Operation operation;  // On the rank's clock.
  size_t instruction;   // In Job::program and Job::timings, which tell when it ran and what it waited for.
};

// All that the rank's ledger saw, in the host's order, whether or not it was being recorded.
std::vector<HostOperation> OperationsOf(const Job& job, int rank);

// The same as the daemon makes of the rank's segments.
Digest DigestOf(const Job& job, int rank);

enum class Detail : uint8_t { kDigests, kSegments };

// One part a host. kSegments writes every record as well as the digests, and takes several times as long.
absl::Status WriteCapture(const Job& job, const std::filesystem::path& folder, Detail detail = Detail::kDigests);

}  // namespace ndtrace::sim
