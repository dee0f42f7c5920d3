#pragma once

// Writes, reads back and removes a recording's files other than its segments. No job may be locked during these calls.

#include "daemon/node/jobs/job_table.h"

namespace ndtrace {

// These files are beside a recording's part. They hold its pb::StartRequest and its pb::AutomaticCapture.
inline constexpr char kRequestFile[] = "request";
inline constexpr char kOutcomeFile[] = "outcome";

// Writes the manifest if it has changed. A failure is logged once, and the write is tried again later.
absl::Status SaveManifest(const NodeOptions& options, Job& job, PartFolder& folder);
// Writes the manifests of all recordings whose `save_at` has come by that time.
void SaveDueManifests(const JobTable& jobs, HostTime time);
absl::Status SaveBesidePart(const PartFolder& folder, const char* name, const google::protobuf::MessageLite& message);
// Removes a recording from its job and from the disk.
void DiscardRecording(const NodeOptions& options, Job& job, PartFolder& folder);
// Adds the jobs and recordings that an earlier daemon left in the state folder. No other thread may use `jobs` yet.
void RestoreRecordings(JobTable& jobs);

// Where an automatic capture's report goes.
std::filesystem::path ReportFolder(const NodeOptions& options, uint64_t recording);

}  // namespace ndtrace
