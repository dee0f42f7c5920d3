#pragma once

// Opens recordings, and begins and ends them on time or after the requested steps.

#include "daemon/node/jobs/job_table.h"

namespace ndtrace {

// What the coordinating daemon decides for all hosts.
struct RecordingPlan {
  uint64_t id = 0;
  HostTime begin{};
  pb::Roster roster;
  uint32_t place = 0;           // This host's index in the roster.
  std::string clock_reference;  // The clock_id of the daemon whose clock is to be probed, if any.
};

// Adds a recording of the job's live processes, which invalidates pointers to its other recordings. It writes no file.
Recording& OpenRecording(const NodeOptions& options, JobState& job, const RecordingPlan& plan, pb::Level level,
                         const RecordingLength& length);
// Applies the parts of a request that the manifest does not hold. The recording began at `began_at`.
void ApplyRequest(const pb::StartRequest& request, HostTime began_at, JobState& job, Recording& recording);
// Postpones the recording if it is to skip many steps and the ledgers can count them.
void PostponeIfWorthwhile(const JobState& job, Recording& recording, HostTime now);

// Begins a postponed recording or ends a running one, if its time has come. The job must not be locked.
void AdvanceRecording(const NodeOptions& options, Job& job);
// Sets the end of each recording that holds the requested steps. It is slow, since it reads the recordings.
void CountRecordedSteps(const JobTable& jobs);

}  // namespace ndtrace
