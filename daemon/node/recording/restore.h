#pragma once

#include "daemon/node/jobs/job_table.h"

namespace ndtrace {

// Adds the jobs and recordings that an earlier daemon left in the state folder. No other thread may use `jobs` yet.
void RestoreRecordings(JobTable& jobs);

}  // namespace ndtrace
