#pragma once

#include "daemon/node/jobs/queries.h"
#include "daemon/node/recording/disk_keeper.h"
#include "daemon/node/recording/lifecycle.h"

namespace ndtrace {

// Starts and stops this host's part of recordings on request. Thread-safe: all that it changes belongs to a job.
class RecordingControl {
 public:
  RecordingControl(const JobTable& jobs, DiskKeeper& disk) : jobs_(jobs), disk_(disk) {}

  // Waits for the processes to begin. If none does, the result says why, and no recording is left.
  absl::StatusOr<pb::HostStart> Start(const Caller& caller, const pb::StartRequest& request,
                                      const RecordingPlan& plan) const;
  // Waits for the last batches. An `id` other than 0 names the recording.
  absl::StatusOr<pb::HostStop> Stop(const Caller& caller, const pb::JobSelector& selector, HostTime stop,
                                    uint64_t id = 0, bool sampling_goes_on = false) const;
  // Makes a recording that agents began by themselves part of one that spans several hosts.
  absl::Status Join(const Caller& caller, const pb::PeerJoin& request) const;

  bool IsRunning(uint64_t recording) const;
  // Does nothing unless that recording is running.
  void AddClockProbe(uint64_t recording, const pb::ClockExchange& exchange) const;

 private:
  absl::StatusOr<Recording*> OpenWhenIdle(const LockedJob& job, const pb::StartRequest& request,
                                          const RecordingPlan& plan) const;
  absl::StatusOr<pb::HostStart> AwaitBeginning(const LockedJob& job, const PartFolder& folder, HostTime deadline) const;

  const JobTable& jobs_;
  DiskKeeper& disk_;
};

}  // namespace ndtrace
