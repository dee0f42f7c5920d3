#include "daemon/cluster/job_search.h"

#include <algorithm>
#include <map>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/status.h"
#include "base/text.h"
#include "proto/roster.h"

namespace ndtrace {
namespace {

const pb::HostFound& FoundOn(const Peer* peer) { return peer->reply.found(); }
const pb::JobSummary& JobOn(const Peer* peer) { return FoundOn(peer).status().job(); }

void AskToFind(FanOut& fan_out, const Peers& peers, const pb::PeerFind& find) {
  fan_out.Ask(peers, [&](const Peer& /*peer*/, pb::PeerRequest& request) { *request.mutable_find() = find; });
}

// From here on, every host is asked about this one job.
void PinJob(const pb::JobSummary& summary, pb::JobSelector& job) {
  job.set_name(summary.name());
  job.set_uid(summary.uid());
}

// Puts the whole roster into the holder's reply, in place of its piece. It is gathered from the hosts that the pieces
// name. With `alone` no host is asked, and most entries stay unknown.
void CompleteRoster(FanOut& fan_out, Peer& holder, pb::PeerFind find, bool alone) {
  const pb::HostFound own = FoundOn(&holder);
  if (own.roster().size() == 0) return;
  pb::Roster roster;
  AddToRoster(own.roster(), roster);
  find.set_with_roster(true);
  find.set_recording(own.recording());
  std::set<std::string> asked = {"", roster.entries(own.place() % roster.entries_size()).address()};
  const auto unknown = [](const pb::Roster::Entry& entry) { return entry.address().empty(); };
  while (!alone && std::ranges::any_of(roster.entries(), unknown)) {
    std::vector<std::string> addresses;
    for (const pb::Roster::Entry& entry : roster.entries()) {
      if (entry.absence().empty() && asked.insert(entry.address()).second) addresses.push_back(entry.address());
    }
    if (addresses.empty()) break;
    Peers peers = fan_out.AddWithSelf(addresses);
    std::erase_if(peers, [&](const Peer* peer) { return peer->local || peer == &holder; });
    AskToFind(fan_out, peers, find);
    for (Peer* peer : WithoutFailed(peers)) {
      if (FoundOn(peer).recording() == own.recording()) AddToRoster(FoundOn(peer).roster(), roster);
      peer->reply.mutable_found()->clear_roster();
    }
  }
  *holder.reply.mutable_found()->mutable_roster() = std::move(roster);
}

// Where the job may be, by what this host knows of it. Nothing if only the configuration can tell.
absl::StatusOr<std::optional<std::vector<std::string>>> KnownHosts(Peer& self, pb::PeerFind::Purpose purpose) {
  if (!self.status.ok()) return std::nullopt;
  const pb::HostFound& found = FoundOn(&self);
  const bool inspecting = purpose == pb::PeerFind::INSPECT;
  std::vector<std::string> names;
  if (found.has_place() && (!inspecting || (found.running() && found.roster().entries_size() > 1))) {
    for (int place = 0; place < found.roster().entries_size(); ++place) {
      const pb::Roster::Entry& entry = found.roster().entries(place);
      if (place != found.place() && !entry.address().empty() && (inspecting || entry.absence().empty()))
        names.push_back(entry.address());
    }
    return names;
  }
  // Jobs on other hosts may have the same name, but they are no part of this one.
  if (JobHosts{.hosts = {&self}}.HasAllRanks()) return names;
  if (found.scheduler_hosts().empty()) return std::nullopt;
  absl::StatusOr<std::vector<std::string>> listed = ParseHostList(found.scheduler_hosts());
  if (!listed.ok()) {
    return absl::FailedPreconditionError(absl::StrCat("the job's SLURM_JOB_NODELIST cannot be read (",
                                                      listed.status().message(), "); give its hosts with --hosts"));
  }
  // A container's name for this host need not be Slurm's.
  return listed->size() == 1 ? names : *std::move(listed);
}

absl::Status WithFailedHosts(const absl::Status& status, const Peers& failed) {
  if (failed.empty()) return status;
  return {status.code(), absl::StrCat(status.message(), ". ", Plural(failed.size(), "other host"), " failed, such as ",
                                      failed[0]->target.name, ": ", failed[0]->status.message())};
}

// Hosts that were given no name have each chosen a job by themselves.
absl::Status ChooseOneJob(JobHosts& found) {
  const auto ended = [](const Peer* peer) { return !JobOn(peer).alive(); };
  if (!found.job.has_name() && !std::ranges::all_of(found.hosts, ended)) {
    const std::string name = JobOn(*std::ranges::find_if_not(found.hosts, ended)).name();
    std::erase_if(found.hosts, [&](const Peer* peer) { return ended(peer) && JobOn(peer).name() != name; });
  }
  const pb::JobSummary& first = JobOn(found.hosts.front());
  for (const Peer* peer : found.hosts) {
    const pb::JobSummary& other = JobOn(peer);
    if (other.name() == first.name() && other.uid() == first.uid()) continue;
    return absl::FailedPreconditionError(absl::StrFormat(
        "the hosts have several jobs, such as '%s' of uid %d and '%s' of uid %d; choose one with %s", first.name(),
        first.uid(), other.name(), other.uid(), found.job.has_name() ? "--uid" : "--job"));
  }
  PinJob(first, found.job);
  return absl::OkStatus();
}

// A host remembers an ended job of the same name, whose ranks may now be elsewhere.
void DropEarlierJobs(Peers& hosts) {
  Peers by_age = hosts;
  std::ranges::stable_sort(by_age, {}, [](const Peer* peer) {
    return std::pair(!JobOn(peer).alive(), FoundOn(peer).recording() != 0 ? FoundOn(peer).age_ns() : INT64_MAX);
  });
  const pb::JobSummary& latest = JobOn(by_age.front());
  std::set<int> taken;
  for (Peer* peer : by_age) {
    const pb::JobSummary& job = JobOn(peer);
    const bool replaced = std::ranges::any_of(job.ranks(), [&](int rank) { return taken.contains(rank); }) ||
                          job.world_size() != latest.world_size() || (job.processes() == 0 && latest.alive());
    if (replaced && !job.alive()) {
      std::erase(hosts, peer);
    } else {
      taken.insert(job.ranks().begin(), job.ranks().end());
    }
  }
}

// So that a host which does not answer goes by its name, and not by its address.
void NameFromRoster(const Peers& peers, const pb::Roster& roster) {
  std::map<std::string, std::string> names;
  for (const pb::Roster::Entry& entry : roster.entries()) names[entry.address()] = entry.host();
  for (Peer* peer : peers) {
    if (names.contains(peer->target.address)) peer->target.name = names[peer->target.address];
  }
}

// Asks this host, then all that may have the job. `guessed` tells whether those were simply the whole cluster.
absl::StatusOr<JobHosts> SearchHosts(FanOut& fan_out, pb::PeerFind& find, bool& guessed) {
  const std::vector<std::string> given(find.job().hosts().begin(), find.job().hosts().end());
  find.mutable_job()->clear_hosts();
  Peer& self = fan_out.self();
  find.set_with_roster(true);
  AskToFind(fan_out, {&self}, find);
  find.set_with_roster(false);
  if (!self.status.ok() && !absl::IsNotFound(self.status)) return self.status;
  if (self.status.ok()) PinJob(JobOn(&self), *find.mutable_job());
  const bool roster_is_stale = find.purpose() == pb::PeerFind::INSPECT && !FoundOn(&self).running();
  CompleteRoster(fan_out, self, find, /*alone=*/!given.empty() || roster_is_stale);

  std::optional<std::vector<std::string>> names = given;
  if (given.empty()) {
    NDT_ASSIGN_OR_RETURN(names, KnownHosts(self, find.purpose()));
  }
  guessed = !names;
  const Peers all = fan_out.AddWithSelf(names.value_or(fan_out.options().hosts));
  NameFromRoster(all, FoundOn(&self).roster());
  AskToFind(fan_out, {all.begin() + 1, all.end()}, find);
  JobHosts found{.job = find.job()};
  for (Peer* peer : all) {
    if (peer->duplicate || (peer->answered && absl::IsNotFound(peer->status))) continue;
    (peer->status.ok() ? found.hosts : found.failed).push_back(peer);
  }
  if (found.hosts.empty()) return WithFailedHosts(self.status, found.failed);
  NDT_RETURN_IF_ERROR(ChooseOneJob(found));
  *find.mutable_job() = found.job;
  return found;
}

Peer* HostWithWantedRecording(const Peers& hosts, const pb::PeerFind& find) {
  const auto order = [&](const Peer* peer) {
    return std::pair(find.purpose() == pb::PeerFind::STOP && !FoundOn(peer).running(), FoundOn(peer).age_ns());
  };
  Peer* holder = nullptr;
  for (Peer* peer : hosts) {
    const uint64_t id = FoundOn(peer).recording();
    if (id == 0 || (find.recording() != 0 && id != find.recording())) continue;
    if (holder == nullptr || (id != FoundOn(holder).recording() && order(peer) < order(holder))) holder = peer;
  }
  return holder;
}

bool HasSelfStartedRecording(const Peer* peer) { return FoundOn(peer).recording() != 0 && !FoundOn(peer).has_place(); }

// Gives each host its place in the roster, and asks it again what it holds.
void JoinRecordings(FanOut& fan_out, const std::map<const Peer*, int>& places, const Peers& peers,
                    const pb::Roster& roster, const pb::PeerFind& find) {
  fan_out.Ask(peers, [&](const Peer& peer, pb::PeerRequest& request) {
    pb::PeerJoin& join = *request.mutable_join();
    join.set_own_recording(FoundOn(&peer).recording());
    join.set_recording(find.recording());
    *join.mutable_roster() = RosterFor(roster, places.at(&peer), /*whole=*/!FoundOn(&peer).takes_roster_piece());
    join.set_place(places.at(&peer));
  });
  AskToFind(fan_out, WithoutFailed(peers), find);
}

// Returns the roster's hosts, each asked about the recording. With `given`, no further ones are contacted.
Peers FollowRoster(FanOut& fan_out, const JobHosts& seen, const pb::Roster& roster, const pb::PeerFind& find,
                   bool given) {
  std::map<const Peer*, int> places;
  std::set<int> filled;
  Peers peers;
  for (Peer* peer : seen.hosts) {
    if (FoundOn(peer).recording() != find.recording() || !FoundOn(peer).has_place()) continue;
    peers.push_back(peer);
    filled.insert(places[peer] = FoundOn(peer).place());
  }
  std::vector<int> lacking;
  std::vector<std::string> addresses;
  for (int place = 0; place < roster.entries_size(); ++place) {
    const pb::Roster::Entry& entry = roster.entries(place);
    if (filled.contains(place) || !entry.absence().empty() || entry.address().empty()) continue;
    lacking.push_back(place);
    addresses.push_back(entry.address());
  }
  Peers again;
  auto place = lacking.begin();
  for (const Peers& each : fan_out.Add(addresses)) {
    for (Peer* peer : each) {
      if ((given && !peer->asked) || !places.try_emplace(peer, *place).second) continue;
      peer->target.name = roster.entries(*place).host();
      peers.push_back(peer);
      if (!peer->asked || peer->answered) again.push_back(peer);
    }
    ++place;
  }
  AskToFind(fan_out, again, find);
  std::erase_if(again, [&](const Peer* peer) { return !roster.joined() || !HasSelfStartedRecording(peer); });
  JoinRecordings(fan_out, places, again, roster, find);
  for (Peer* peer : given ? seen.failed : Peers()) {
    if (!places.contains(peer)) peers.push_back(peer);
  }
  return peers;
}

}  // namespace

bool JobHosts::HasAllRanks() const {
  std::set<int> ranks;
  uint32_t world_size = 0;
  for (const Peer* peer : hosts) {
    ranks.insert(JobOn(peer).ranks().begin(), JobOn(peer).ranks().end());
    world_size = std::max(world_size, JobOn(peer).world_size());
  }
  return world_size != 0 && ranks.size() >= world_size;
}

pb::Roster RosterOf(const JobHosts& found, const PeerOptions& options) {
  pb::Roster roster;
  for (const Peers& peers : {found.hosts, found.HasAllRanks() ? Peers() : found.failed}) {
    for (const Peer* peer : peers) {
      pb::Roster::Entry& entry = *roster.add_entries();
      entry.set_host(peer->target.name);
      entry.set_address(peer->target.address);
      entry.set_absence(absl::StrCat(peer->status.message()));
    }
  }
  if (options.needs_relays(roster.entries_size())) roster.set_size(roster.entries_size());
  return roster;
}

absl::StatusOr<JobHosts> FindJob(FanOut& fan_out, const pb::JobSelector& job) {
  pb::PeerFind find;
  *find.mutable_job() = job;
  bool guessed = false;
  NDT_ASSIGN_OR_RETURN(JobHosts found, SearchHosts(fan_out, find, guessed));
  DropEarlierJobs(found.hosts);
  // Some host of a large cluster is always down.
  if (guessed && found.HasAllRanks()) found.failed.clear();
  return found;
}

absl::StatusOr<JobHosts> FindRecording(FanOut& fan_out, const pb::JobSelector& job, pb::PeerFind::Purpose purpose,
                                       uint64_t id) {
  pb::PeerFind find;
  *find.mutable_job() = job;
  find.set_purpose(purpose);
  find.set_recording(id);
  bool guessed = false;
  NDT_ASSIGN_OR_RETURN(JobHosts seen, SearchHosts(fan_out, find, guessed));
  Peer* holder = HostWithWantedRecording(seen.hosts, find);
  if (holder == nullptr) {
    const std::string none = absl::StrCat("job '", Printable(seen.job.name().substr(0, 100)), "' has no recording");
    if (id != 0) return WithFailedHosts(absl::NotFoundError(absl::StrFormat("%s %016x", none, id)), seen.failed);
    return WithFailedHosts(absl::FailedPreconditionError(none + "; begin one with `ndtrace-cli start`"), seen.failed);
  }
  Peers peers;
  if (HasSelfStartedRecording(holder)) {
    std::erase_if(seen.hosts, [](const Peer* peer) { return !HasSelfStartedRecording(peer); });
    if (id == 0) DropEarlierJobs(seen.hosts);
    // The first host keeps its id, so that a snapshot taken there earlier is still of this recording.
    find.set_recording(id != 0 ? id : FoundOn(seen.hosts.front()).recording());
    if (id != 0 && !FoundOn(holder).running()) seen.hosts = {holder};
    pb::Roster roster = RosterOf(seen, fan_out.options());
    roster.set_joined(true);
    // The agents of a silent host are recording all the same.
    for (pb::Roster::Entry& entry : *roster.mutable_entries()) entry.clear_absence();
    std::map<const Peer*, int> places;
    for (const Peer* peer : seen.hosts) places.emplace(peer, places.size());
    if (roster.entries_size() > 1) JoinRecordings(fan_out, places, seen.hosts, roster, find);
    peers = seen.hosts;
    if (roster.entries_size() > peers.size()) peers.insert(peers.end(), seen.failed.begin(), seen.failed.end());
  } else {
    find.set_recording(FoundOn(holder).recording());
    if (!holder->local) {
      pb::PeerFind with_roster = find;
      with_roster.set_with_roster(true);
      AskToFind(fan_out, {holder}, with_roster);
      if (!holder->status.ok()) return WithFailedHosts(absl::UnavailableError("try again"), {holder});
      CompleteRoster(fan_out, *holder, find, /*alone=*/!job.hosts().empty());
    }
    peers = FollowRoster(fan_out, seen, pb::Roster(FoundOn(holder).roster()), find, !job.hosts().empty());
  }

  JobHosts found{.job = seen.job, .recording = find.recording()};
  for (Peer* peer : peers) {
    if (peer->duplicate) continue;
    if (peer->answered && FoundOn(peer).recording() != found.recording &&
        (peer->status.ok() || absl::IsNotFound(peer->status))) {
      peer->status = absl::NotFoundError("it holds no part of this recording");
    }
    (peer->status.ok() ? found.hosts : found.failed).push_back(peer);
  }
  if (found.hosts.empty()) return WithFailedHosts(absl::UnavailableError("no host has the recording"), found.failed);
  std::stable_partition(found.hosts.begin(), found.hosts.end(), [](const Peer* peer) { return peer->local; });
  return found;
}

}  // namespace ndtrace
