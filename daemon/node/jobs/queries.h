#pragma once

// Finds the job or recording that a request means, among those that its caller may see, and describes it.

#include "daemon/node/jobs/job_table.h"

namespace ndtrace {

// The user who makes a request, as the transport has authenticated them.
struct Caller {
  uid_t uid = 0;
  bool admin = false;
};

// The purpose decides between jobs that match equally. With a `recording` id other than 0, the job that holds that
// recording is chosen.
absl::StatusOr<std::shared_ptr<Job>> SelectJob(const JobTable& jobs, const Caller& caller,
                                               const pb::JobSelector& selector,
                                               pb::PeerFind::Purpose purpose = pb::PeerFind::INSPECT,
                                               uint64_t recording = 0);
// The recording with that id. With 0 it is the latest, except that the automatic capture of a slowdown does not hide a
// recording that the user has yet to fetch.
absl::StatusOr<Recording*> SelectRecording(const NodeOptions& options, JobState& job, uint64_t id);

pb::HostJobs ListJobs(const JobTable& jobs, const Caller& caller);
pb::HostStatus StatusOf(const NodeOptions& options, const JobState& job);
// Describes a job and one of its recordings to a daemon that is looking for the job's hosts.
absl::StatusOr<pb::HostFound> FindOnHost(const JobTable& jobs, const Caller& caller, const pb::PeerFind& request);

// Names the job's latest attempt on every host.
pb::JobSelector SelectorOf(const JobId& id);
// A job's name as messages show it.
std::string QuotedJobName(const std::string& name);
void SortByRank(google::protobuf::RepeatedPtrField<pb::ProcessStatus>& processes);

}  // namespace ndtrace
