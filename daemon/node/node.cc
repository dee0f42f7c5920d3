#include "daemon/node/node.h"

#include "daemon/node/recording/files.h"

namespace ndtrace {

void Node::Restore() {
  RestoreRecordings(jobs);
  stalls.RestoreEvidence();
  jobs.ForgetOldJobs();
}

void Node::Tick() {
  for (const auto& job : jobs.List()) {
    jobs.DetectDeaths(*job);
    AdvanceRecording(jobs.options(), *job);
  }
  jobs.ForgetOldJobs();
  SaveDueManifests(jobs, jobs.now());
}

}  // namespace ndtrace
