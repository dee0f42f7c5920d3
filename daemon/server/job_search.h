#pragma once

// Works out which daemons a request is for.

#include <cstdint>

#include "absl/status/statusor.h"
#include "daemon/peer/fan_out.h"

namespace ndtrace {

struct JobHosts {
  pb::JobSelector job;     // Names that one job on every host.
  uint64_t recording = 0;  // From FindRecording.
  Contacts hosts;          // At least one, and the local one first. Each one's reply has `found`.
  Contacts failed;         // They gave no answer or refused, and may have some of the job.

  // Whether the hosts have every rank that the launcher speaks of.
  bool HasAllRanks() const;
};

// The hosts that run the job, or ran it.
absl::StatusOr<JobHosts> FindJob(FanOut& fan_out, const pb::JobSelector& job);

// The hosts that hold a recording: that of the id, or the job's latest if the id is 0. If the agents began it by
// themselves, on each host apart, their recordings are made one.
absl::StatusOr<JobHosts> FindRecording(FanOut& fan_out, const pb::JobSelector& job, pb::PeerFind::Purpose purpose,
                                       uint64_t id);

// The hosts in their order, then those that failed, unless no rank is lacking.
pb::Roster RosterOf(const JobHosts& found);

}  // namespace ndtrace
