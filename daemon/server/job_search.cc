#include "daemon/server/job_search.h"

#include <algorithm>
#include <map>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/status.h"
#include "base/text.h"

namespace ndtrace {
namespace {

const pb::HostFound& FoundOn(const Contact* contact) { return contact->reply.found(); }
const pb::JobSummary& JobOn(const Contact* contact) { return FoundOn(contact).status().job(); }

void AskToFind(FanOut& fan_out, const Contacts& contacts, const pb::PeerFind& find) {
  fan_out.Ask(contacts, [&](const Contact& /*contact*/, pb::PeerRequest& request) { *request.mutable_find() = find; });
}

// From here on, every host is asked about this one job.
void PinJob(const pb::JobSummary& summary, pb::JobSelector& job) {
  job.set_name(summary.name());
  job.set_uid(summary.uid());
}

// Where the job may be, by what this host knows of it. Nothing if only the configuration can tell.
absl::StatusOr<std::optional<std::vector<std::string>>> KnownHosts(Contact& self, pb::PeerFind::Purpose purpose) {
  if (!self.status.ok()) return std::nullopt;
  const pb::HostFound& found = FoundOn(&self);
  const bool inspecting = purpose == pb::PeerFind::INSPECT;
  std::vector<std::string> names;
  if (found.has_place() && (!inspecting || (found.running() && found.roster().entries_size() > 1))) {
    for (int place = 0; place < found.roster().entries_size(); ++place) {
      const pb::Roster::Entry& entry = found.roster().entries(place);
      if (place != found.place() && (inspecting || entry.absence().empty())) names.push_back(entry.address());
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

absl::Status WithSilentHosts(const absl::Status& status, const Contacts& failed) {
  if (failed.empty()) return status;
  return {status.code(), absl::StrCat(status.message(), ". ", Plural(failed.size(), "other host"), " failed, such as ",
                                      failed[0]->target.name, ": ", failed[0]->status.message())};
}

// Hosts that were given no name have each chosen a job by themselves.
absl::Status ChooseOneJob(JobHosts& found) {
  const auto ended = [](const Contact* contact) { return !JobOn(contact).alive(); };
  if (!found.job.has_name() && !std::ranges::all_of(found.hosts, ended)) {
    const std::string name = JobOn(*std::ranges::find_if_not(found.hosts, ended)).name();
    std::erase_if(found.hosts, [&](const Contact* contact) { return ended(contact) && JobOn(contact).name() != name; });
  }
  const pb::JobSummary& first = JobOn(found.hosts.front());
  for (const Contact* contact : found.hosts) {
    const pb::JobSummary& other = JobOn(contact);
    if (other.name() == first.name() && other.uid() == first.uid()) continue;
    return absl::FailedPreconditionError(absl::StrFormat(
        "the hosts have several jobs, such as '%s' of uid %d and '%s' of uid %d; choose one with %s", first.name(),
        first.uid(), other.name(), other.uid(), found.job.has_name() ? "--uid" : "--job"));
  }
  PinJob(first, found.job);
  return absl::OkStatus();
}

// A host remembers an ended job of the same name, whose ranks may now be elsewhere.
void DropEarlierJobs(Contacts& hosts) {
  Contacts by_age = hosts;
  std::ranges::stable_sort(by_age, {}, [](const Contact* contact) {
    return std::pair(!JobOn(contact).alive(),
                     FoundOn(contact).recording() != 0 ? FoundOn(contact).age_ns() : INT64_MAX);
  });
  const pb::JobSummary& latest = JobOn(by_age.front());
  std::set<int> taken;
  for (Contact* contact : by_age) {
    const pb::JobSummary& job = JobOn(contact);
    const bool replaced = std::ranges::any_of(job.ranks(), [&](int rank) { return taken.contains(rank); }) ||
                          job.world_size() != latest.world_size() || (job.processes() == 0 && latest.alive());
    if (replaced && !job.alive()) {
      std::erase(hosts, contact);
    } else {
      taken.insert(job.ranks().begin(), job.ranks().end());
    }
  }
}

// So that a host which does not answer goes by its name, and not by its address.
void NameFromRoster(const Contacts& contacts, const pb::Roster& roster) {
  std::map<std::string, std::string> names;
  for (const pb::Roster::Entry& entry : roster.entries()) names[entry.address()] = entry.host();
  for (Contact* contact : contacts) {
    if (names.contains(contact->target.address)) contact->target.name = names[contact->target.address];
  }
}

// Asks this host, then all that may have the job. `guessed` tells whether those were simply the whole cluster.
absl::StatusOr<JobHosts> SearchHosts(FanOut& fan_out, pb::PeerFind& find, bool& guessed) {
  const std::vector<std::string> given(find.job().hosts().begin(), find.job().hosts().end());
  find.mutable_job()->clear_hosts();
  Contact& self = fan_out.self();
  find.set_with_roster(true);
  AskToFind(fan_out, {&self}, find);
  find.set_with_roster(false);
  if (!self.status.ok() && !absl::IsNotFound(self.status)) return self.status;
  if (self.status.ok()) PinJob(JobOn(&self), *find.mutable_job());

  std::optional<std::vector<std::string>> names = given;
  if (given.empty()) {
    NDT_ASSIGN_OR_RETURN(names, KnownHosts(self, find.purpose()));
  }
  guessed = !names;
  const Contacts all = fan_out.AddWithSelf(names.value_or(fan_out.options().hosts));
  NameFromRoster(all, FoundOn(&self).roster());
  AskToFind(fan_out, {all.begin() + 1, all.end()}, find);
  JobHosts found{.job = find.job()};
  for (Contact* contact : all) {
    if (contact->duplicate || (contact->answered && absl::IsNotFound(contact->status))) continue;
    (contact->status.ok() ? found.hosts : found.failed).push_back(contact);
  }
  if (found.hosts.empty()) return WithSilentHosts(self.status, found.failed);
  NDT_RETURN_IF_ERROR(ChooseOneJob(found));
  *find.mutable_job() = found.job;
  return found;
}

// The host whose recording is the one meant, or null.
Contact* LeadingHost(const Contacts& hosts, const pb::PeerFind& find) {
  const auto order = [&](const Contact* contact) {
    return std::pair(find.purpose() == pb::PeerFind::STOP && !FoundOn(contact).running(), FoundOn(contact).age_ns());
  };
  Contact* lead = nullptr;
  for (Contact* contact : hosts) {
    const uint64_t id = FoundOn(contact).recording();
    if (id == 0 || (find.recording() != 0 && id != find.recording())) continue;
    if (lead == nullptr || (id != FoundOn(lead).recording() && order(contact) < order(lead))) lead = contact;
  }
  return lead;
}

bool BeganAlone(const Contact* contact) { return FoundOn(contact).recording() != 0 && !FoundOn(contact).has_place(); }

// Gives each host its place in the roster, and asks it again what it holds.
void JoinRecordings(FanOut& fan_out, const std::map<const Contact*, int>& places, const Contacts& contacts,
                    const pb::Roster& roster, const pb::PeerFind& find) {
  fan_out.Ask(contacts, [&](const Contact& contact, pb::PeerRequest& request) {
    pb::PeerJoin& join = *request.mutable_join();
    join.set_own_recording(FoundOn(&contact).recording());
    join.set_recording(find.recording());
    *join.mutable_roster() = roster;
    join.set_place(places.at(&contact));
  });
  Contacts joined = contacts;
  std::erase_if(joined, [](const Contact* contact) { return !contact->status.ok(); });
  AskToFind(fan_out, joined, find);
}

// The roster's hosts, each asked about the recording. With `given`, no further ones are contacted.
Contacts FollowRoster(FanOut& fan_out, const JobHosts& seen, const pb::Roster& roster, const pb::PeerFind& find,
                      bool given) {
  std::map<const Contact*, int> places;
  std::set<int> held;
  Contacts contacts;
  for (Contact* contact : seen.hosts) {
    if (FoundOn(contact).recording() != find.recording() || !FoundOn(contact).has_place()) continue;
    contacts.push_back(contact);
    held.insert(places[contact] = FoundOn(contact).place());
  }
  std::vector<int> lacking;
  std::vector<std::string> addresses;
  for (int place = 0; place < roster.entries_size(); ++place) {
    if (held.contains(place) || !roster.entries(place).absence().empty()) continue;
    lacking.push_back(place);
    addresses.push_back(roster.entries(place).address());
  }
  Contacts again;
  auto place = lacking.begin();
  for (const Contacts& each : fan_out.Add(addresses)) {
    for (Contact* contact : each) {
      if ((given && !contact->asked) || !places.try_emplace(contact, *place).second) continue;
      contact->target.name = roster.entries(*place).host();
      contacts.push_back(contact);
      if (!contact->asked || contact->answered) again.push_back(contact);
    }
    ++place;
  }
  AskToFind(fan_out, again, find);
  std::erase_if(again, [&](const Contact* contact) { return !roster.joined() || !BeganAlone(contact); });
  JoinRecordings(fan_out, places, again, roster, find);
  for (Contact* contact : given ? seen.failed : Contacts()) {
    if (!places.contains(contact)) contacts.push_back(contact);
  }
  return contacts;
}

}  // namespace

bool JobHosts::HasAllRanks() const {
  std::set<int> ranks;
  uint32_t world_size = 0;
  for (const Contact* contact : hosts) {
    ranks.insert(JobOn(contact).ranks().begin(), JobOn(contact).ranks().end());
    world_size = std::max(world_size, JobOn(contact).world_size());
  }
  return world_size != 0 && ranks.size() >= world_size;
}

pb::Roster RosterOf(const JobHosts& found) {
  pb::Roster roster;
  for (const Contacts& contacts : {found.hosts, found.HasAllRanks() ? Contacts() : found.failed}) {
    for (const Contact* contact : contacts) {
      pb::Roster::Entry& entry = *roster.add_entries();
      entry.set_host(contact->target.name);
      entry.set_address(contact->target.address);
      entry.set_absence(absl::StrCat(contact->status.message()));
    }
  }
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
  Contact* lead = LeadingHost(seen.hosts, find);
  if (lead == nullptr) {
    const std::string name = Printable(seen.job.name().substr(0, 100));
    return WithSilentHosts(id != 0 ? absl::NotFoundError(absl::StrFormat("job '%s' has no recording %016x", name, id))
                                   : absl::FailedPreconditionError(absl::StrCat(
                                         "job '", name, "' has no recording; begin one with `ndtrace-cli start`")),
                           seen.failed);
  }
  Contacts contacts;
  if (BeganAlone(lead)) {
    std::erase_if(seen.hosts, [](const Contact* contact) { return !BeganAlone(contact); });
    if (id == 0) DropEarlierJobs(seen.hosts);
    // The first host keeps its id, so that a snapshot taken there earlier is still of this recording.
    find.set_recording(id != 0 ? id : FoundOn(seen.hosts.front()).recording());
    if (id != 0 && !FoundOn(lead).running()) seen.hosts = {lead};
    pb::Roster roster = RosterOf(seen);
    roster.set_joined(true);
    // The agents of a silent host are recording all the same.
    for (pb::Roster::Entry& entry : *roster.mutable_entries()) entry.clear_absence();
    std::map<const Contact*, int> places;
    for (const Contact* contact : seen.hosts) places.emplace(contact, places.size());
    if (roster.entries_size() > 1) JoinRecordings(fan_out, places, seen.hosts, roster, find);
    contacts = seen.hosts;
    if (roster.entries_size() > contacts.size())
      contacts.insert(contacts.end(), seen.failed.begin(), seen.failed.end());
  } else {
    find.set_recording(FoundOn(lead).recording());
    if (!lead->local) {
      pb::PeerFind with_roster = find;
      with_roster.set_with_roster(true);
      AskToFind(fan_out, {lead}, with_roster);
      if (!lead->status.ok()) return WithSilentHosts(absl::UnavailableError("try again"), {lead});
    }
    contacts = FollowRoster(fan_out, seen, pb::Roster(FoundOn(lead).roster()), find, !job.hosts().empty());
  }

  JobHosts found{.job = seen.job, .recording = find.recording()};
  for (Contact* contact : contacts) {
    if (contact->duplicate) continue;
    if (contact->answered && FoundOn(contact).recording() != found.recording &&
        (contact->status.ok() || absl::IsNotFound(contact->status))) {
      contact->status = absl::NotFoundError("it holds no part of this recording");
    }
    (contact->status.ok() ? found.hosts : found.failed).push_back(contact);
  }
  if (found.hosts.empty()) return WithSilentHosts(absl::UnavailableError("no host has the recording"), found.failed);
  std::stable_partition(found.hosts.begin(), found.hosts.end(), [](const Contact* contact) { return contact->local; });
  return found;
}

}  // namespace ndtrace
