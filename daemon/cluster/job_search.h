#pragma once

// Finds the daemons that a request concerns.

#include <cstdint>

#include "absl/status/statusor.h"
#include "daemon/cluster/fan_out.h"

namespace ndtrace {

struct JobHosts {
  pb::JobSelector job;     // It selects this one job on every host.
  uint64_t recording = 0;  // Only FindRecording sets this.
  Peers hosts;             // At least one, and the local one first. Each one's reply has `found`.
  Peers failed;            // They gave no answer or refused, and may have some of the job.

  // Whether the hosts have as many ranks as the job's world size.
  bool HasAllRanks() const;
};

// The hosts that run the job, or ran it.
absl::StatusOr<JobHosts> FindJob(FanOut& fan_out, const pb::JobSelector& job);

// The hosts that hold a recording: that of the id, or the job's latest if the id is 0. If the agents began it by
// themselves, on each host apart, their recordings are made one.
absl::StatusOr<JobHosts> FindRecording(FanOut& fan_out, const pb::JobSelector& job, pb::PeerFind::Purpose purpose,
                                       uint64_t id);

// Lists the hosts in their order, followed by those that failed if any rank is missing.
pb::Roster RosterOf(const JobHosts& found, const PeerOptions& options);

}  // namespace ndtrace
