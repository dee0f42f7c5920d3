#pragma once

#include <functional>
#include <memory>

#include "absl/status/statusor.h"
#include "daemon/analysis/hang/hang.h"
#include "daemon/cluster/fan_out.h"
#include "daemon/cluster/job_search.h"
#include "daemon/cluster/responder.h"

namespace ndtrace {

// Carries out one user's request on all the hosts that it concerns. It keeps nothing afterwards, so any daemon can take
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
  // Analyses a silent job, and tells all its hosts whether it is stalled. Returns the hang unless it was known already.
  absl::StatusOr<std::optional<Hang>> CheckForHang(const pb::JobSelector& job);
  // Returns false while any host is still recording. Otherwise, or with `force`, it stops the recording on all of them.
  absl::StatusOr<bool> StopIfComplete(const pb::JobSelector& job, uint64_t recording, bool force);

  absl::StatusOr<pb::HistoryReply> JobHistory(const pb::HistoryRequest& request);
  absl::StatusOr<pb::HealthReply> Health(const pb::HistoryRequest& request);
  // Offers the event to the host with the job's lowest rank, or to the next if that one fails. If it is news there,
  // this tells all the others and returns true, so that of the hosts which notice the same thing, one succeeds.
  absl::StatusOr<bool> Announce(const pb::JobSelector& job, const pb::Event& event);

  struct Comparison {
    pb::StragglerCheck check;
    bool has_all_ranks = false;
    std::vector<std::string> other_hosts;  // Their addresses.
  };
  absl::StatusOr<Comparison> CompareEnqueues(const pb::JobSelector& job);
  // Tells the hosts that CompareEnqueues has just asked.
  void PublishCheck(const pb::StragglerCheck& check);
  size_t hosts_asked() const { return fan_out_.size(); }

 private:
  std::vector<std::string> HostsToAsk(const pb::HistoryRequest& request);
  // Asks this host and the named ones, and returns them.
  Peers AskForHistory(const std::vector<std::string>& names, pb::HistoryRequest request,
                      pb::HistoryRequest* (pb::PeerRequest::*call)());
  void Tell(const Peers& hosts, const pb::PeerEvent& message);
  // Of daemons that want an automatic capture at once, this succeeds for one.
  absl::Status ReserveCapture(const pb::JobSelector& job, const Peers& hosts, int64_t interval_ns);
  absl::StatusOr<pb::JobSnapshot> GatherSnapshots(const JobHosts& found);
  // Each host stops the recording that it was found to have.
  void StopOnHosts(const Peers& hosts, bool sampling_goes_on);
  // Ends the parts of a stopped recording on hosts that missed its `stop`. Returns whether there were any.
  // With `automatic`, it ends automatic captures too.
  bool RepeatMissedStops(const Peers& hosts, bool automatic = false);

  const Responder& local_;
  const Caller caller_;
  const int64_t lead_ns_;
  FanOut fan_out_;
  JobHosts compared_;
};

// Answers another daemon's call, and passes it on if it asks for that. `caller` is what this host grants to its user.
pb::PeerReply AnswerPeer(const Responder& local, const PeerOptions& options, std::unique_ptr<PeerLinks> links,
                         const Caller& caller, const pb::PeerRequest& request);

using CoordinatorFactory = std::function<Coordinator(const Caller&)>;

}  // namespace ndtrace
