#pragma once

#include <cstdint>
#include <map>

#include "daemon/node/jobs/job_table.h"
#include "proto/stacks.pb.h"

namespace ndtrace {

// Asks the job's agents for their threads' stacks, and waits a second at most. By instance; a process that has not
// answered has only a problem, and one that has ended nothing.
std::map<uint64_t, pb::ProcessStacks> RequestStacks(const JobTable& jobs, const LockedJob& job);

// Cuts stacks down to about `most_bytes`. The main thread stays longest, and threads without Python go first.
pb::ProcessStacks TrimStacks(const pb::ProcessStacks& stacks, size_t most_bytes);

}  // namespace ndtrace
