// The Coordinator's requests about history and events.

#include <algorithm>
#include <map>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/limits.h"
#include "base/status.h"
#include "daemon/cluster/coordinator.h"
#include "daemon/node/history/events.h"
#include "daemon/node/history/health_counter.h"
#include "daemon/node/history/merge.h"
#include "daemon/node/history/straggler.h"

namespace ndtrace {
namespace {

// A host may wait for its disk three times.
constexpr int64_t kHistoryWorkNs = 16 * kSecond;
constexpr size_t kRecordsOfAllHosts = 20'000;
constexpr size_t kFewestRecordsOfAHost = 20;
constexpr size_t kMostRecordsOfAHost = 2000;
// Smaller differences between wall clocks are left alone, as they may be only the round trip.
constexpr int64_t kNotableSkewNs = kSecond;
// Each rank's pauses take about 2 KiB.
constexpr uint32_t kMostComparedRanks = 32'768;

// An older daemon answers a call that it does not know with no result.
void FailUnless(bool has_result, Peer& peer) {
  if (peer.status.ok() && !has_result) peer.status = absl::UnimplementedError("its ndtraced is too old for this");
}

template <typename Result>
Result ResultOf(Peer& peer, bool has_result, Result& result) {
  FailUnless(has_result, peer);
  Result own = peer.status.ok() ? std::move(result) : Result();
  own.set_host(peer.target.name);
  own.set_problem(absl::StrCat(peer.status.message()));
  return own;
}

const pb::JobSummary& SummaryOn(const Peer* peer) { return peer->reply.found().status().job(); }

}  // namespace

Peers Coordinator::AskForHistory(const std::vector<std::string>& names, pb::HistoryRequest request,
                                 pb::HistoryRequest* (pb::PeerRequest::*call)()) {
  Peers hosts = fan_out_.AddWithSelf(names);
  request.clear_hosts();
  request.set_most_jobs(std::clamp(kRecordsOfAllHosts / hosts.size(), kFewestRecordsOfAHost, kMostRecordsOfAHost));
  fan_out_.Ask(
      hosts, [&](const Peer& /*peer*/, pb::PeerRequest& each) { *(each.*call)() = request; }, kHistoryWorkNs);
  std::erase_if(hosts, [](const Peer* peer) { return peer->duplicate; });
  return hosts;
}

std::vector<std::string> Coordinator::HostsToAsk(const pb::HistoryRequest& request) {
  if (!request.hosts().empty()) return {request.hosts().begin(), request.hosts().end()};
  std::vector<std::string> names = fan_out_.options().hosts;
  if (!request.has_name() || !names.empty()) return names;
  // Without a list of the cluster's hosts, only Slurm tells where the job ran.
  for (const Peer* self : AskForHistory({}, request, &pb::PeerRequest::mutable_history)) {
    for (const pb::JobRecord& record : self->reply.history().jobs()) {
      if (record.scheduler_hosts().empty() || names.size() >= kMaxHosts) continue;
      const std::vector<std::string> listed =
          ParseHostList(record.scheduler_hosts()).value_or(std::vector<std::string>());
      if (listed.size() > 1) names.insert(names.end(), listed.begin(), listed.end());
    }
  }
  return names;
}

absl::StatusOr<pb::HistoryReply> Coordinator::JobHistory(const pb::HistoryRequest& request) {
  if (request.has_uid() && request.uid() != caller_.uid && !caller_.admin) {
    return absl::PermissionDeniedError("only root and ndtraced's --admin-group see other users' jobs");
  }
  const Peers hosts = AskForHistory(HostsToAsk(request), request, &pb::PeerRequest::mutable_history);
  const int64_t to_wall_ns = absl::GetCurrentTimeNanos() - local_.options().now();
  pb::HistoryReply reply;
  std::map<std::string, int64_t> shifts_ns;
  for (Peer* peer : hosts) {
    const bool has_result = peer->reply.has_history();
    pb::HostHistory& host = *reply.add_hosts() = ResultOf(*peer, has_result, *peer->reply.mutable_history());
    if (peer->local || !peer->status.ok() || host.wall_ns() == 0) continue;
    const int64_t answered_ns = std::clamp<int64_t>(peer->reply.now_ns(), 0, kMaxTime) - peer->offset_ns;
    const int64_t shift_ns = answered_ns + to_wall_ns - std::clamp<int64_t>(host.wall_ns(), 0, kMaxTime);
    if (std::abs(shift_ns) - kNotableSkewNs > peer->round_trip_ns) shifts_ns[host.host()] = shift_ns;
  }
  for (pb::HostHistory& host : *reply.mutable_hosts()) {
    for (pb::JobRecord& record : *host.mutable_jobs()) {
      ShiftWallTimes(
          host.host(), [&](const std::string& name) { return shifts_ns[name]; }, record);
    }
  }
  for (pb::JobRecord& record : MergeJobRecords(*reply.mutable_hosts())) {
    if (!request.has_attempt() || record.attempt() == request.attempt()) *reply.add_jobs() = std::move(record);
  }
  return reply;
}

absl::StatusOr<pb::HealthReply> Coordinator::Health(const pb::HistoryRequest& request) {
  pb::HistoryRequest of_all = request;
  of_all.clear_name();
  pb::HealthReply reply;
  for (Peer* peer : AskForHistory(HostsToAsk(of_all), of_all, &pb::PeerRequest::mutable_health)) {
    const bool has_result = peer->reply.has_health();
    *reply.add_hosts() = ResultOf(*peer, has_result, *peer->reply.mutable_health());
  }
  std::stable_sort(reply.mutable_hosts()->pointer_begin(), reply.mutable_hosts()->pointer_end(),
                   [](const auto* a, const auto* b) { return IsLessHealthy(a->whole(), b->whole()); });
  return reply;
}

void Coordinator::Tell(const Peers& hosts, const pb::PeerEvent& message) {
  fan_out_.Ask(hosts, [&](const Peer& /*peer*/, pb::PeerRequest& request) { *request.mutable_event() = message; });
  for (Peer* peer : hosts) FailUnless(peer->reply.has_is_news(), *peer);
}

absl::StatusOr<bool> Coordinator::Announce(const pb::JobSelector& job, const pb::Event& event) {
  NDT_ASSIGN_OR_RETURN(const JobHosts found, FindJob(fan_out_, job));
  Peers hosts = found.hosts;
  const auto is_stalled = [](const Peer* peer) { return SummaryOn(peer).stalled_ns() != 0; };
  if (event.recovered() == pb::Event::STALL && std::ranges::any_of(hosts, is_stalled)) return false;
  // Older daemons give no condition, and cannot decide.
  std::erase_if(hosts, [](const Peer* peer) { return !SummaryOn(peer).has_condition(); });
  std::ranges::sort(hosts, {}, [](const Peer* peer) {
    const auto& ranks = SummaryOn(peer).ranks();
    return std::pair(ranks.empty() ? kMaxRanks : ranks[0], peer->reply.daemon());
  });
  pb::PeerEvent message;
  *message.mutable_job() = found.job;
  *message.mutable_event() = event;
  for (auto arbiter = hosts.begin(); arbiter != hosts.end(); ++arbiter) {
    const pb::JobCondition condition = SummaryOn(*arbiter).condition();
    Tell({*arbiter}, message);
    if (!(*arbiter)->status.ok()) continue;
    message.set_agreed(true);
    if ((*arbiter)->reply.is_news()) {
      Tell({arbiter + 1, hosts.end()}, message);
      return true;
    }
    // This host has missed the announcement, or is about to get it.
    const pb::Event* open = OpenEvent(condition, event.kind());
    if (open != nullptr) *message.mutable_event() = *open;
    if (open != nullptr || event.kind() == pb::Event::RECOVERY) Tell({&fan_out_.self()}, message);
    return false;
  }
  return absl::UnavailableError("none of the job's hosts took the event");
}

absl::StatusOr<Coordinator::Comparison> Coordinator::CompareEnqueues(const pb::JobSelector& job) {
  NDT_ASSIGN_OR_RETURN(const JobHosts found, FindJob(fan_out_, job));
  Comparison result{.has_all_ranks = found.HasAllRanks()};
  uint32_t world_size = 0;
  for (const Peer* peer : found.hosts) {
    world_size = std::max(world_size, SummaryOn(peer).world_size());
    if (!peer->local) result.other_hosts.push_back(peer->target.address);
  }
  compared_ = found;
  if (world_size > kMostComparedRanks) {
    result.check = StragglerCannotBeTold(absl::StrCat("the job has more than ", kMostComparedRanks, " ranks"));
    return result;
  }
  fan_out_.AgreeOnTime(found.hosts, 0);  // It compares the clocks.
  fan_out_.Ask(WithoutFailed(found.hosts),
               [&](const Peer& /*peer*/, pb::PeerRequest& each) { *each.mutable_enqueues() = found.job; });
  std::vector<TimedEnqueues> ranks;
  for (Peer* peer : found.hosts) {
    FailUnless(peer->reply.has_enqueues(), *peer);
    if (!peer->status.ok()) {
      result.check =
          StragglerCannotBeTold(absl::StrCat("host ", peer->target.name, " failed: ", peer->status.message()));
      return result;
    }
    const int64_t taken_ns = std::clamp<int64_t>(peer->reply.enqueues().now_ns(), 0, kMaxTime) - peer->offset_ns;
    for (const pb::RankEnqueues& rank : peer->reply.enqueues().ranks()) {
      ranks.push_back({&rank, taken_ns, std::min(peer->round_trip_ns / 2, kMaxDuration)});
    }
  }
  result.check = FindStraggler(ranks, world_size);
  return result;
}

void Coordinator::PublishCheck(const pb::StragglerCheck& check) {
  pb::PeerEvent message;
  *message.mutable_job() = compared_.job;
  *message.mutable_check() = check;
  Tell(WithoutFailed(compared_.hosts), message);
}

}  // namespace ndtrace
