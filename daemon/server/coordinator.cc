#include "daemon/server/coordinator.h"

#include <algorithm>
#include <future>
#include <map>
#include <mutex>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/status.h"
#include "base/text.h"

namespace ndtrace {
namespace {

// Longer than the lead and a host's own waits for its agents.
constexpr int64_t kAgentsWorkNs = 15 * kSecond;
constexpr int64_t kSnapshotWorkNs = 1500 * kMillisecond;
constexpr int64_t kDefaultFetchTimeoutNs = 300 * kSecond;

pb::PeerRequest IdentityOf(const Caller& caller) {
  pb::PeerRequest request;
  request.set_uid(caller.uid);
  request.set_admin(caller.admin);
  return request;
}

Contacts InGoodState(Contacts contacts) {
  std::erase_if(contacts, [](const Contact* contact) { return !contact->status.ok(); });
  return contacts;
}

absl::Status FailureOf(const Contact& contact) {
  if (contact.local) return contact.status;
  // The CLI takes these two codes for its own connection's.
  const bool lost = absl::IsUnavailable(contact.status) || absl::IsDeadlineExceeded(contact.status);
  return {lost ? absl::StatusCode::kAborted : contact.status.code(),
          absl::StrCat("host ", contact.target.name, ": ", contact.status.message())};
}

// One result for each host, taken from its latest reply. Fails if no host has one.
template <typename Reply, typename Pick>
absl::StatusOr<Reply> GatherResults(const JobHosts& found, Pick pick) {
  if (InGoodState(found.hosts).empty()) return FailureOf(*found.hosts.front());
  Reply reply;
  for (const Contacts& contacts : {found.hosts, found.failed}) {
    for (const Contact* contact : contacts) {
      auto& result = *reply.add_hosts();
      if (contact->status.ok()) result = pick(contact->reply);
      result.set_host(contact->target.name);
      result.set_problem(absl::StrCat(contact->status.message()));
    }
  }
  return reply;
}

bool IsRecording(const Contact* contact) { return contact->reply.found().running(); }

uint64_t CountRanks(const Contacts& hosts) {
  uint64_t members = 0, world_size = 0;
  for (const Contact* contact : hosts) {
    members += contact->reply.found().members();
    world_size = std::max<uint64_t>(world_size, contact->reply.found().status().job().world_size());
  }
  return std::max(members, world_size);
}

}  // namespace

Coordinator::Coordinator(const Responder& local, const PeerOptions& options, std::unique_ptr<PeerLinks> links,
                         const Caller& caller)
    : local_(local),
      caller_(caller),
      lead_ns_(options.lead_ns.value_or(kLeadNs)),
      fan_out_(options,
               {.name = local.host().name(),
                .now = [&local] { return local.host().now(); },
                .answer = [&local, caller](const pb::PeerRequest& request) { return local.Answer(caller, request); }},
               std::move(links), IdentityOf(caller)) {}

absl::StatusOr<pb::JobsReply> Coordinator::Jobs(const pb::JobsRequest& request) {
  std::vector<std::string> names(request.hosts().begin(), request.hosts().end());
  if (request.all_hosts()) names.insert(names.end(), fan_out_.options().hosts.begin(), fan_out_.options().hosts.end());
  if (request.all_hosts() && names.empty()) {
    return absl::FailedPreconditionError("this daemon knows no other hosts; start it with --peers, or give --hosts");
  }
  JobHosts all{.hosts = fan_out_.AddWithSelf(names)};
  fan_out_.Ask(all.hosts, [](const Contact& /*contact*/, pb::PeerRequest& each) { each.mutable_jobs(); });
  std::erase_if(all.hosts, [](const Contact* contact) { return contact->duplicate; });
  return GatherResults<pb::JobsReply>(all, [](const pb::PeerReply& reply) { return reply.jobs(); });
}

absl::StatusOr<pb::CheckReply> Coordinator::Check(const pb::JobsRequest& request) {
  JobHosts all{.hosts = fan_out_.AddWithSelf(
                   request.all_hosts() ? fan_out_.options().hosts
                                       : std::vector<std::string>(request.hosts().begin(), request.hosts().end()))};
  // This round compares the monotonic clocks, which the slow replies of the next could not.
  fan_out_.Ask(all.hosts, [](const Contact& /*contact*/, pb::PeerRequest& /*each*/) {});
  std::erase_if(all.hosts, [](const Contact* contact) { return contact->duplicate; });
  const auto fill = [&](const Contact& contact, pb::PeerRequest& each) {
    const bool probed = !contact.local && local_.probes() != nullptr;
    *each.mutable_check() = probed ? local_.probes()->reference() : pb::ClockReference();
  };
  fan_out_.Ask(InGoodState(all.hosts), fill, kCheckProbingNs);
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
  const auto fill = [&](const Contact& /*contact*/, pb::PeerRequest& each) { *each.mutable_snapshot() = found.job; };
  fan_out_.Ask(found.hosts, fill, kSnapshotWorkNs);
  if (InGoodState(found.hosts).empty()) return FailureOf(*found.hosts.front());
  const int64_t to_wall_ns = absl::GetCurrentTimeNanos() - local_.host().now();
  pb::JobSnapshot whole;
  for (const Contacts& contacts : {found.hosts, found.failed}) {
    for (Contact* contact : contacts) {
      pb::HostSnapshot& host = *whole.add_hosts();
      pb::JobSnapshot own;
      if (contact->status.ok() && own.ParseFromString(contact->reply.snapshot().snapshot()) && own.hosts_size() == 1) {
        host = std::move(*own.mutable_hosts(0));
        const int64_t taken_ns = std::clamp<int64_t>(contact->reply.now_ns(), 0, kMaxTime) - contact->offset_ns;
        if (!host.saved()) host.set_wall_ns(taken_ns + to_wall_ns);
        if (contact == found.hosts.front()) whole.set_attempt(own.attempt());
      } else {
        host.set_problem(contact->status.ok() ? "it sent no snapshot" : absl::StrCat(contact->status.message()));
      }
      host.set_host(contact->target.name);
      contact->reply.clear_snapshot();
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

absl::StatusOr<std::optional<Hang>> Coordinator::JudgeSilence(const pb::JobSelector& job) {
  NDT_ASSIGN_OR_RETURN(const JobHosts found, FindJob(fan_out_, job));
  const bool known = found.hosts.front()->reply.found().status().job().stalled_ns() != 0;
  NDT_ASSIGN_OR_RETURN(const pb::JobSnapshot snapshot, GatherSnapshots(found));
  NDT_ASSIGN_OR_RETURN(Hang hang, AnalyseHang(snapshot));
  const bool stalled = hang.state == "hung";
  const auto fill = [&](const Contact& /*contact*/, pb::PeerRequest& each) {
    *each.mutable_verdict()->mutable_job() = found.job;
    each.mutable_verdict()->set_stalled(stalled);
  };
  fan_out_.Ask(InGoodState(found.hosts), fill, kSnapshotWorkNs);
  return stalled && !known ? std::optional(std::move(hang)) : std::nullopt;
}

absl::Status Coordinator::ClaimCapture(const pb::JobSelector& job, const Contacts& hosts, int64_t interval_ns) {
  Contact* arbiter = *std::ranges::min_element(hosts, {}, [](const Contact* contact) {
    const auto& ranks = contact->reply.found().status().job().ranks();
    return std::pair(ranks.empty() ? INT32_MAX : ranks[0], contact->reply.daemon());
  });
  fan_out_.Ask({arbiter}, [&](const Contact& /*contact*/, pb::PeerRequest& request) {
    *request.mutable_claim()->mutable_job() = job;
    request.mutable_claim()->set_interval_ns(interval_ns);
  });
  return arbiter->status.ok() ? absl::OkStatus() : FailureOf(*arbiter);
}

absl::StatusOr<bool> Coordinator::Conclude(const pb::JobSelector& job, uint64_t recording, bool force) {
  NDT_ASSIGN_OR_RETURN(const JobHosts found, FindRecording(fan_out_, job, pb::PeerFind::STOP, recording));
  if (!force && std::ranges::any_of(found.hosts, IsRecording)) return false;
  StopFound(found.hosts, /*sampling_goes_on=*/true);  // It waits for the last records.
  return true;
}

absl::StatusOr<pb::StartReply> Coordinator::Start(const pb::StartRequest& request) {
  NDT_ASSIGN_OR_RETURN(JobHosts found, FindJob(fan_out_, request.job()));
  // A user does not wait for an automatic capture.
  if (StopStragglers(found.hosts, request.automatic().empty())) {
    NDT_ASSIGN_OR_RETURN(found, FindJob(fan_out_, request.job()));
  }
  if (const auto busy = std::ranges::find_if(found.hosts, IsRecording); busy != found.hosts.end()) {
    return absl::AlreadyExistsError(absl::StrCat("job '", found.job.name().substr(0, 100),
                                                 "' is already being recorded on ", (*busy)->target.name,
                                                 "; end that with `ndtrace-cli stop`"));
  }
  if (!request.automatic().empty()) {
    const bool samples = request.every_ns() != 0;
    const auto stopped = [](const Contact* contact) { return contact->reply.found().sampling_stopped(); };
    if (samples && std::ranges::any_of(found.hosts, stopped)) {
      std::erase_if(found.hosts, [](const Contact* contact) { return contact->reply.found().recording() == 0; });
      StopFound(found.hosts, /*sampling_goes_on=*/false);
      return absl::CancelledError("a user has stopped the sampling on other hosts");
    }
    const int64_t interval_ns = samples ? request.every_ns() / 2 : local_.host().options().automatic.interval_ns;
    NDT_RETURN_IF_ERROR(ClaimCapture(found.job, found.hosts, interval_ns));
  }
  pb::PeerStart start;
  *start.mutable_request() = request;
  *start.mutable_request()->mutable_job() = found.job;
  start.set_recording(RandomId());
  if (local_.probes() != nullptr) *start.mutable_clock() = local_.probes()->reference();
  *start.mutable_roster() = RosterOf(found);
  std::map<const Contact*, uint32_t> places;
  for (const Contact* contact : found.hosts) places.emplace(contact, places.size());

  const int64_t begin_ns = fan_out_.AgreeOnTime(found.hosts, lead_ns_);
  for (const Contact* contact : found.hosts) {
    start.mutable_roster()->mutable_entries(places[contact])->set_absence(absl::StrCat(contact->status.message()));
  }
  const auto fill = [&](const Contact& contact, pb::PeerRequest& each) {
    *each.mutable_start() = start;
    each.mutable_start()->set_begin_ns(begin_ns + contact.offset_ns);
    each.mutable_start()->set_place(places[&contact]);
  };
  fan_out_.Ask(InGoodState(found.hosts), fill, kAgentsWorkNs);
  NDT_ASSIGN_OR_RETURN(pb::StartReply reply,
                       GatherResults<pb::StartReply>(found, [](const pb::PeerReply& each) { return each.started(); }));
  reply.set_recording(start.recording());
  return reply;
}

void Coordinator::StopFound(const Contacts& hosts, bool sampling_goes_on) {
  std::map<const Contact*, uint64_t> recordings;
  for (const Contact* contact : hosts) recordings[contact] = contact->reply.found().recording();
  const int64_t stop_ns = fan_out_.AgreeOnTime(hosts, lead_ns_);
  const auto fill = [&](const Contact& contact, pb::PeerRequest& request) {
    request.mutable_stop()->set_recording(recordings[&contact]);
    request.mutable_stop()->set_sampling_goes_on(sampling_goes_on);
    request.mutable_stop()->set_stop_ns(stop_ns + contact.offset_ns);
  };
  fan_out_.Ask(InGoodState(hosts), fill, kAgentsWorkNs);
}

bool Coordinator::StopStragglers(const Contacts& hosts, bool automatic) {
  std::set<uint64_t> stopped;
  for (const Contact* contact : hosts) {
    const pb::HostFound& found = contact->reply.found();
    if (found.stop_asked() || (automatic && found.automatic())) stopped.insert(found.recording());
  }
  Contacts stragglers = hosts;
  std::erase_if(stragglers, [&](const Contact* contact) {
    return !IsRecording(contact) || !stopped.contains(contact->reply.found().recording());
  });
  if (!stragglers.empty()) StopFound(stragglers, /*sampling_goes_on=*/true);
  return !stragglers.empty();
}

absl::StatusOr<pb::StopReply> Coordinator::Stop(const pb::JobSelector& job) {
  NDT_ASSIGN_OR_RETURN(const JobHosts found, FindRecording(fan_out_, job, pb::PeerFind::STOP, 0));
  StopFound(found.hosts, /*sampling_goes_on=*/false);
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
  StopStragglers(found.hosts);

  std::mutex sending;
  const auto send_from = [&](size_t source, pb::FetchChunk& chunk) {
    chunk.set_source(source);
    const std::lock_guard lock(sending);
    return send(chunk);
  };
  // A source is a position in this list.
  Contacts sources = InGoodState(found.hosts);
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
  if (InGoodState(found.hosts).empty()) return FailureOf(*found.hosts.front());

  const std::set<Contact*> tried(sources.begin(), sources.end());
  for (const Contacts& contacts : {found.hosts, found.failed}) {
    std::ranges::copy_if(contacts, std::back_inserter(sources), [&](Contact* one) { return !tried.contains(one); });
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
