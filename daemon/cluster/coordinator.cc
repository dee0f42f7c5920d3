#include "daemon/cluster/coordinator.h"

#include <algorithm>
#include <future>
#include <map>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/status.h"
#include "proto/roster.h"

namespace ndtrace {
namespace {

// Longer than ndtraced's --lead plus a host's own waits for its agents.
constexpr int64_t kAgentsWorkNs = 15 * kSecond;
constexpr int64_t kSnapshotWorkNs = 1500 * kMillisecond;
constexpr int64_t kDefaultFetchTimeoutNs = 300 * kSecond;

pb::PeerRequest IdentityOf(const Caller& caller) {
  pb::PeerRequest request;
  request.set_uid(caller.uid);
  request.set_admin(caller.admin);
  return request;
}

absl::Status FailureOf(const Peer& peer) {
  if (peer.local) return peer.status;
  // The CLI takes these two codes for its own connection's.
  const bool lost = absl::IsUnavailable(peer.status) || absl::IsDeadlineExceeded(peer.status);
  return {lost ? absl::StatusCode::kAborted : peer.status.code(),
          absl::StrCat("host ", peer.target.name, ": ", peer.status.message())};
}

// One result for each host, taken from its latest reply. Fails if no host has one.
template <typename Reply, typename Pick>
absl::StatusOr<Reply> GatherResults(const JobHosts& found, Pick pick) {
  if (WithoutFailed(found.hosts).empty()) return FailureOf(*found.hosts.front());
  Reply reply;
  for (const Peers& peers : {found.hosts, found.failed}) {
    for (const Peer* peer : peers) {
      auto& result = *reply.add_hosts();
      if (peer->status.ok()) result = pick(peer->reply);
      result.set_host(peer->target.name);
      result.set_problem(absl::StrCat(peer->status.message()));
    }
  }
  return reply;
}

bool IsRecording(const Peer* peer) { return peer->reply.found().running(); }

uint64_t CountRanks(const Peers& hosts) {
  uint64_t members = 0, world_size = 0;
  for (const Peer* peer : hosts) {
    members += peer->reply.found().members();
    world_size = std::max<uint64_t>(world_size, peer->reply.found().status().job().world_size());
  }
  return std::max(members, world_size);
}

LocalPeer LocalPeerOf(const Responder& local, const Caller& caller) {
  return {.name = local.options().name,
          .now = local.options().now,
          .answer = [&local, caller](const pb::PeerRequest& request) { return local.Answer(caller, request); }};
}

}  // namespace

pb::PeerReply AnswerPeer(const Responder& local, const PeerOptions& options, std::unique_ptr<PeerLinks> links,
                         const Caller& caller, const pb::PeerRequest& request) {
  if (!request.has_relay()) return local.Answer(caller, request);
  // Each host decides for itself whether it believes that the user is an administrator.
  FanOut fan_out(options, LocalPeerOf(local, caller), std::move(links), IdentityOf({request.uid(), request.admin()}));
  return fan_out.Relay(request.relay(), local.probes() != nullptr ? local.probes()->reference() : pb::ClockReference());
}

Coordinator::Coordinator(const Responder& local, const PeerOptions& options, std::unique_ptr<PeerLinks> links,
                         const Caller& caller)
    : local_(local),
      caller_(caller),
      lead_ns_(options.lead_ns.value_or(kLeadNs)),
      fan_out_(options, LocalPeerOf(local, caller), std::move(links), IdentityOf(caller)) {}

absl::StatusOr<pb::JobsReply> Coordinator::Jobs(const pb::JobsRequest& request) {
  std::vector<std::string> names(request.hosts().begin(), request.hosts().end());
  if (request.all_hosts()) names.insert(names.end(), fan_out_.options().hosts.begin(), fan_out_.options().hosts.end());
  if (request.all_hosts() && names.empty()) {
    return absl::FailedPreconditionError("this daemon knows no other hosts; start it with --peers, or give --hosts");
  }
  JobHosts all{.hosts = fan_out_.AddWithSelf(names)};
  fan_out_.Ask(all.hosts, [](const Peer& /*peer*/, pb::PeerRequest& each) { each.mutable_jobs(); });
  std::erase_if(all.hosts, [](const Peer* peer) { return peer->duplicate; });
  return GatherResults<pb::JobsReply>(all, [](const pb::PeerReply& reply) { return reply.jobs(); });
}

absl::StatusOr<pb::CheckReply> Coordinator::Check(const pb::JobsRequest& request) {
  JobHosts all{.hosts = fan_out_.AddWithSelf(
                   request.all_hosts() ? fan_out_.options().hosts
                                       : std::vector<std::string>(request.hosts().begin(), request.hosts().end()))};
  // This round compares the monotonic clocks, which the slow replies of the next could not.
  fan_out_.Ask(all.hosts, [](const Peer& /*peer*/, pb::PeerRequest& /*each*/) {});
  std::erase_if(all.hosts, [](const Peer* peer) { return peer->duplicate; });
  const auto fill = [&](const Peer& peer, pb::PeerRequest& each) {
    const bool probed = !peer.local && local_.probes() != nullptr;
    *each.mutable_check() = probed ? local_.probes()->reference() : pb::ClockReference();
  };
  fan_out_.Ask(WithoutFailed(all.hosts), fill, kCheckProbingNs);
  NDT_ASSIGN_OR_RETURN(pb::CheckReply reply,
                       GatherResults<pb::CheckReply>(all, [](const pb::PeerReply& each) { return each.checked(); }));
  const int64_t own_wall_ns = reply.hosts(0).wall_skew_ns();
  for (int i = 0; i < reply.hosts_size(); ++i) {
    const int64_t wall_ns = std::clamp(reply.hosts(i).wall_skew_ns(), -kMaxTime, kMaxTime);
    reply.mutable_hosts(i)->set_wall_skew_ns(wall_ns - own_wall_ns + all.hosts[i]->offset_ns);
  }
  reply.set_answers_probes(local_.probes() != nullptr);
  return reply;
}

absl::StatusOr<pb::StatusReply> Coordinator::Status(const pb::JobSelector& job) {
  NDT_ASSIGN_OR_RETURN(const JobHosts found, FindJob(fan_out_, job));
  const auto pick = [](const pb::PeerReply& each) { return each.found().status(); };
  NDT_ASSIGN_OR_RETURN(pb::StatusReply reply, GatherResults<pb::StatusReply>(found, pick));
  SetLags({reply.mutable_hosts()->pointer_begin(), reply.mutable_hosts()->pointer_end()});
  return reply;
}

absl::StatusOr<pb::JobSnapshot> Coordinator::GatherSnapshots(const JobHosts& found) {
  const auto fill = [&](const Peer& /*peer*/, pb::PeerRequest& each) { *each.mutable_snapshot() = found.job; };
  fan_out_.Ask(found.hosts, fill, kSnapshotWorkNs);
  if (WithoutFailed(found.hosts).empty()) return FailureOf(*found.hosts.front());
  const int64_t to_wall_ns = absl::GetCurrentTimeNanos() - local_.options().now();
  pb::JobSnapshot whole;
  for (const Peers& peers : {found.hosts, found.failed}) {
    for (Peer* peer : peers) {
      pb::HostSnapshot& host = *whole.add_hosts();
      pb::JobSnapshot own;
      if (peer->status.ok() && own.ParseFromString(peer->reply.snapshot().snapshot()) && own.hosts_size() == 1) {
        host = std::move(*own.mutable_hosts(0));
        const int64_t taken_ns = std::clamp<int64_t>(peer->reply.now_ns(), 0, kMaxTime) - peer->offset_ns;
        if (!host.saved()) host.set_wall_ns(taken_ns + to_wall_ns);
        if (peer == found.hosts.front()) whole.set_attempt(own.attempt());
      } else {
        host.set_problem(peer->status.ok() ? "it sent no snapshot" : absl::StrCat(peer->status.message()));
      }
      host.set_host(peer->target.name);
      peer->reply.clear_snapshot();
    }
  }
  whole.set_name(found.job.name());
  whole.set_uid(found.job.uid());
  return whole;
}

absl::StatusOr<pb::SnapshotReply> Coordinator::Snapshot(const pb::JobSelector& job) {
  NDT_ASSIGN_OR_RETURN(const JobHosts found, FindJob(fan_out_, job));
  NDT_ASSIGN_OR_RETURN(const pb::JobSnapshot snapshot, GatherSnapshots(found));
  pb::SnapshotReply reply;
  reply.set_snapshot(snapshot.SerializeAsString());
  return reply;
}

absl::StatusOr<std::optional<Hang>> Coordinator::CheckForHang(const pb::JobSelector& job) {
  NDT_ASSIGN_OR_RETURN(const JobHosts found, FindJob(fan_out_, job));
  const pb::JobSummary& summary = found.hosts.front()->reply.found().status().job();
  const bool known = summary.stalled_ns() != 0 && summary.condition().has_stall();
  NDT_ASSIGN_OR_RETURN(const pb::JobSnapshot snapshot, GatherSnapshots(found));
  NDT_ASSIGN_OR_RETURN(Hang hang, AnalyseHang(snapshot));
  const bool stalled = hang.state == "hung";
  const auto fill = [&](const Peer& /*peer*/, pb::PeerRequest& each) {
    *each.mutable_verdict()->mutable_job() = found.job;
    each.mutable_verdict()->set_stalled(stalled);
  };
  fan_out_.Ask(WithoutFailed(found.hosts), fill, kSnapshotWorkNs);
  return stalled && !known ? std::optional(std::move(hang)) : std::nullopt;
}

absl::Status Coordinator::ReserveCapture(const pb::JobSelector& job, const Peers& hosts, int64_t interval_ns) {
  Peer* arbiter = *std::ranges::min_element(hosts, {}, [](const Peer* peer) {
    const auto& ranks = peer->reply.found().status().job().ranks();
    return std::pair(ranks.empty() ? INT32_MAX : ranks[0], peer->reply.daemon());
  });
  fan_out_.Ask({arbiter}, [&](const Peer& /*peer*/, pb::PeerRequest& request) {
    *request.mutable_claim()->mutable_job() = job;
    request.mutable_claim()->set_interval_ns(interval_ns);
  });
  return arbiter->status.ok() ? absl::OkStatus() : FailureOf(*arbiter);
}

absl::StatusOr<bool> Coordinator::StopIfComplete(const pb::JobSelector& job, uint64_t recording, bool force) {
  NDT_ASSIGN_OR_RETURN(const JobHosts found, FindRecording(fan_out_, job, pb::PeerFind::STOP, recording));
  if (!force && std::ranges::any_of(found.hosts, IsRecording)) return false;
  StopOnHosts(found.hosts, /*sampling_goes_on=*/true);  // It waits for the last records.
  return true;
}

absl::StatusOr<pb::StartReply> Coordinator::Start(const pb::StartRequest& request) {
  NDT_ASSIGN_OR_RETURN(JobHosts found, FindJob(fan_out_, request.job()));
  // A user does not wait for an automatic capture.
  if (RepeatMissedStops(found.hosts, request.automatic().empty())) {
    NDT_ASSIGN_OR_RETURN(found, FindJob(fan_out_, request.job()));
  }
  if (const auto busy = std::ranges::find_if(found.hosts, IsRecording); busy != found.hosts.end()) {
    return absl::AlreadyExistsError(absl::StrCat("job '", found.job.name().substr(0, 100),
                                                 "' is already being recorded on ", (*busy)->target.name,
                                                 "; end that with `ndtrace-cli stop`"));
  }
  if (!request.automatic().empty()) {
    const bool samples = request.every_ns() != 0;
    const auto stopped = [](const Peer* peer) { return peer->reply.found().sampling_stopped(); };
    if (samples && std::ranges::any_of(found.hosts, stopped)) {
      std::erase_if(found.hosts, [](const Peer* peer) { return peer->reply.found().recording() == 0; });
      StopOnHosts(found.hosts, /*sampling_goes_on=*/false);
      return absl::CancelledError("a user has stopped the sampling on other hosts");
    }
    const int64_t interval_ns = samples ? request.every_ns() / 2 : local_.options().automatic.interval_ns;
    NDT_RETURN_IF_ERROR(ReserveCapture(found.job, found.hosts, interval_ns));
  }
  pb::PeerStart start;
  *start.mutable_request() = request;
  *start.mutable_request()->mutable_job() = found.job;
  start.set_recording(RandomId());
  if (local_.probes() != nullptr) *start.mutable_clock() = local_.probes()->reference();
  pb::Roster roster = RosterOf(found, fan_out_.options());
  std::set<const Peer*> older;
  for (const Peer* peer : found.hosts) {
    if (!peer->reply.found().takes_roster_piece()) older.insert(peer);
  }
  std::map<const Peer*, uint32_t> places;
  for (const Peer* peer : found.hosts) places.emplace(peer, places.size());

  const HostTime begin = fan_out_.AgreeOnTime(found.hosts, lead_ns_);
  for (const Peer* peer : found.hosts) {
    roster.mutable_entries(places[peer])->set_absence(absl::StrCat(peer->status.message()));
  }
  const auto fill = [&](const Peer& peer, pb::PeerRequest& each) {
    *each.mutable_start() = start;
    each.mutable_start()->set_begin_ns(begin + peer.offset_ns);
    each.mutable_start()->set_place(places[&peer]);
    *each.mutable_start()->mutable_roster() = RosterFor(roster, places[&peer], /*whole=*/older.contains(&peer));
  };
  fan_out_.Ask(WithoutFailed(found.hosts), fill, kAgentsWorkNs);
  NDT_ASSIGN_OR_RETURN(pb::StartReply reply,
                       GatherResults<pb::StartReply>(found, [](const pb::PeerReply& each) { return each.started(); }));
  reply.set_recording(start.recording());
  return reply;
}

void Coordinator::StopOnHosts(const Peers& hosts, bool sampling_goes_on) {
  std::map<const Peer*, uint64_t> recordings;
  for (const Peer* peer : hosts) recordings[peer] = peer->reply.found().recording();
  const HostTime stop = fan_out_.AgreeOnTime(hosts, lead_ns_);
  const auto fill = [&](const Peer& peer, pb::PeerRequest& request) {
    request.mutable_stop()->set_recording(recordings[&peer]);
    request.mutable_stop()->set_sampling_goes_on(sampling_goes_on);
    request.mutable_stop()->set_stop_ns(stop + peer.offset_ns);
  };
  fan_out_.Ask(WithoutFailed(hosts), fill, kAgentsWorkNs);
}

bool Coordinator::RepeatMissedStops(const Peers& hosts, bool automatic) {
  std::set<uint64_t> stopped;
  for (const Peer* peer : hosts) {
    const pb::HostFound& found = peer->reply.found();
    if (found.stop_asked() || (automatic && found.automatic())) stopped.insert(found.recording());
  }
  Peers missed = hosts;
  std::erase_if(missed, [&](const Peer* peer) {
    return !IsRecording(peer) || !stopped.contains(peer->reply.found().recording());
  });
  if (!missed.empty()) StopOnHosts(missed, /*sampling_goes_on=*/true);
  return !missed.empty();
}

absl::StatusOr<pb::StopReply> Coordinator::Stop(const pb::JobSelector& job) {
  NDT_ASSIGN_OR_RETURN(const JobHosts found, FindRecording(fan_out_, job, pb::PeerFind::STOP, 0));
  StopOnHosts(found.hosts, /*sampling_goes_on=*/false);
  return GatherResults<pb::StopReply>(found, [](const pb::PeerReply& reply) { return reply.stopped(); });
}

absl::Status Coordinator::Fetch(const pb::FetchRequest& request, const ChunkSink& send) {
  NDT_ASSIGN_OR_RETURN(const JobHosts found,
                       FindRecording(fan_out_, request.job(), pb::PeerFind::FETCH, request.recording()));
  pb::FetchRequest each = request;
  *each.mutable_job() = found.job;
  each.set_recording(found.recording);
  if (request.ranks().empty() && request.small_job() != 0 && CountRanks(found.hosts) > request.small_job()) {
    each.set_digests_only(true);
  }
  RepeatMissedStops(found.hosts);

  absl::Mutex sending;  // The local part and the others take turns on the one stream.
  const auto send_from = [&](size_t source, pb::FetchChunk& chunk) {
    chunk.set_source(source);
    const absl::MutexLock lock(&sending);
    return send(chunk);
  };
  // A source is a position in this list.
  Peers sources = WithoutFailed(found.hosts);
  const bool with_own = std::erase(sources, &fan_out_.self()) > 0;
  std::future<absl::Status> own;
  if (with_own) {
    own = std::async(std::launch::async, [&, source = sources.size()] {
      return local_.SendPart(caller_, each, [&](pb::FetchChunk& chunk) { return send_from(source, chunk); });
    });
  }
  const int64_t timeout_ns = std::min(request.timeout_ns(), kMaxDuration);
  fan_out_.Fetch(sources, each, timeout_ns > 0 ? timeout_ns : kDefaultFetchTimeoutNs, send_from);
  if (with_own) sources.emplace_back(&fan_out_.self())->status = own.get();
  if (WithoutFailed(found.hosts).empty()) return FailureOf(*found.hosts.front());

  const std::set<Peer*> tried(sources.begin(), sources.end());
  for (const Peers& peers : {found.hosts, found.failed}) {
    std::ranges::copy_if(peers, std::back_inserter(sources), [&](Peer* one) { return !tried.contains(one); });
  }
  for (size_t source = 0; source < sources.size(); ++source) {
    if (sources[source]->status.ok()) continue;
    pb::FetchChunk chunk;
    chunk.mutable_end()->set_host(sources[source]->target.name);
    chunk.mutable_end()->set_problem(absl::StrCat(sources[source]->status.message()));
    send_from(source, chunk);
  }
  return absl::OkStatus();
}

}  // namespace ndtrace
