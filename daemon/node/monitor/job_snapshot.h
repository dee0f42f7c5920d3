#pragma once

#include "daemon/node/jobs/job_table.h"

namespace ndtrace {

// This host's share of what the hang analysis needs, or the job's saved evidence if that says more. If the job is being
// recorded and has been silent for `flush_after_ns`, this first waits for its agents to force a flush of CUPTI.
// The job must not be locked.
pb::JobSnapshot SnapshotJob(const JobTable& jobs, Job& job, int64_t flush_after_ns);

// Whether the job's saved evidence says more than its processes do now.
bool PrefersEvidence(const JobState& job);

}  // namespace ndtrace
