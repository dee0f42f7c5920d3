#pragma once

#include <functional>
#include <memory>

#include "absl/status/statusor.h"
#include "daemon/analysis/hang/hang.h"
#include "daemon/peer/fan_out.h"
#include "daemon/server/job_search.h"
#include "daemon/server/responder.h"

namespace ndtrace {

// Carries one user's request out on all the hosts that it concerns. It keeps nothing afterwards, so any daemon can take
// the next one. See control.proto for what a reply holds.
class Coordinator {
 public:
  Coordinator(const Responder& local, const PeerOptions& options, std::unique_ptr<PeerLinks> links,
              const Caller& caller);

  absl::StatusOr<pb::JobsReply> Jobs(const pb::JobsRequest& request);
  absl::StatusOr<pb::CheckReply> Check(const pb::JobsRequest& request);
  absl::StatusOr<pb::StatusReply> Status(const pb::JobSelector& job);
  absl::StatusOr<pb::StartReply> Start(const pb::StartRequest& request);
  absl::StatusOr<pb::StopReply> Stop(const pb::JobSelector& job);
  // `send` is called by one thread at a time.
  absl::Status Fetch(const pb::FetchRequest& request, const ChunkSink& send);
  absl::StatusOr<pb::SnapshotReply> Snapshot(const pb::JobSelector& job);
  // Tells all the job's hosts whether it is stalled, and gives the hang if that is news.
  absl::StatusOr<std::optional<Hang>> JudgeSilence(const pb::JobSelector& job);
  // Whether that recording is over on all its hosts. With `force`, it is ended first.
  absl::StatusOr<bool> Conclude(const pb::JobSelector& job, uint64_t recording, bool force);

 private:
  // Of daemons that want an automatic capture at once, this succeeds for one.
  absl::Status ClaimCapture(const pb::JobSelector& job, const Contacts& hosts, int64_t interval_ns);
  absl::StatusOr<pb::JobSnapshot> GatherSnapshots(const JobHosts& found);
  // Each host stops the recording that it was found to have.
  void StopFound(const Contacts& hosts, bool sampling_goes_on);
  // Ends the parts of a stopped recording on hosts that missed its `stop`. Gives whether there were any.
  // With `automatic`, it ends automatic captures too.
  bool StopStragglers(const Contacts& hosts, bool automatic = false);

  const Responder& local_;
  const Caller caller_;
  const int64_t lead_ns_;
  FanOut fan_out_;
};

}  // namespace ndtrace
