#pragma once

#include <set>

#include "daemon/node/health/health_monitor.h"
#include "daemon/node/jobs/queries.h"
#include "daemon/node/recording/disk_budget.h"

namespace ndtrace {

// Notices jobs whose ledgers fall silent, and keeps the last snapshot of a stalled or crashed job as evidence for
// `hang`. Its const methods are thread-safe, and the others are for one thread at a time.
class StallMonitor {
 public:
  StallMonitor(JobTable& jobs, const HealthMonitor& health, const DiskBudget& budget)
      : jobs_(jobs), health_(health), budget_(budget) {}

  absl::StatusOr<pb::JobSnapshot> Snapshot(const Caller& caller, const pb::JobSelector& selector) const;
  // The jobs that are due to be checked for a hang, on all their hosts. Call it several times a second.
  std::vector<pb::JobSelector> FindSilentJobs() const;
  // Takes the result of such a check, by this daemon or another.
  absl::Status ApplyVerdict(const Caller& caller, const pb::PeerVerdict& verdict) const;

  // Takes the evidence of jobs that have crashed, into memory.
  void NoteCrashes() const;
  // Does that too, and brings all files of evidence up to date.
  void SaveEvidence();
  void RestoreEvidence();
  // With single_recording, this takes the place of SaveEvidence: it writes a snapshot into the recording's part.
  void SaveSnapshotInPart() const;

 private:
  JobTable& jobs_;
  const HealthMonitor& health_;
  const DiskBudget& budget_;
  std::set<std::string> saved_;  // The folders in kLedgersFolder.
};

}  // namespace ndtrace
