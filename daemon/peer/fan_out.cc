#include "daemon/peer/fan_out.h"

#include <algorithm>
#include <future>
#include <set>

#include "absl/strings/ascii.h"

namespace ndtrace {
namespace {

// One thread makes all the TLS handshakes, so a wide call needs longer.
constexpr int64_t kTimeForEachHostNs = 5 * kMillisecond;
constexpr int64_t kMaxSpreadNs = 2 * kSecond;

std::vector<HostPort> EndpointsOf(const Contacts& contacts) {
  std::vector<HostPort> endpoints;
  endpoints.reserve(contacts.size());
  for (const Contact* contact : contacts) endpoints.push_back(contact->target.endpoint);
  return endpoints;
}

}  // namespace

FanOut::FanOut(const PeerOptions& options, LocalPeer local, std::unique_ptr<PeerLinks> links, pb::PeerRequest identity)
    : options_(options), local_(std::move(local)), links_(std::move(links)), identity_(std::move(identity)) {
  const bool one_address = options.listen && options.listen->host != "0.0.0.0" && options.listen->host != "::";
  const HostPort own = one_address ? *options.listen : HostPort{absl::AsciiStrToLower(local_.name), options.port()};
  contacts_.push_back({.target = {.name = local_.name, .address = own.ToString()}, .local = true, .round_trip_ns = 0});
  if (one_address) by_endpoint_[own.ToString()] = &self();
}

bool FanOut::IsSelf(const std::string& name) const {
  const absl::StatusOr<HostPort> host = ParseHostPort(name);
  if (name == contacts_.front().target.address) return true;
  if (!host.ok() || (host->port != 0 && host->port != options_.port())) return false;
  // Schedulers write a host's name without its domain.
  const std::string own = absl::AsciiStrToLower(local_.name);
  return host->host == own || host->host == own.substr(0, own.find('.'));
}

std::vector<Contacts> FanOut::Add(const std::vector<std::string>& names) {
  std::vector<std::string> others = names;
  std::erase_if(others, [&](const std::string& name) { return IsSelf(name); });
  std::vector<std::vector<PeerTarget>> targets;
  if (!others.empty()) targets = FindTargets(others, options_);
  std::vector<Contacts> result;
  auto next = targets.begin();
  for (const std::string& name : names) {
    Contacts& found = result.emplace_back();
    if (IsSelf(name)) {
      found.push_back(&self());
      continue;
    }
    for (PeerTarget& target : *next++) {
      Contact*& known = by_endpoint_[target.status.ok() ? target.endpoint.ToString() : target.address];
      if (known == nullptr) known = &contacts_.emplace_back(Contact{.target = std::move(target)});
      found.push_back(known);
    }
  }
  return result;
}

Contacts FanOut::AddWithSelf(const std::vector<std::string>& names) {
  Contacts all = {&self()};
  std::set<Contact*> seen = {&self()};
  for (const Contacts& each : Add(names)) {
    std::ranges::copy_if(each, std::back_inserter(all), [&](Contact* contact) { return seen.insert(contact).second; });
  }
  return all;
}

void FanOut::Take(Contact& contact, absl::StatusOr<pb::PeerReply> reply) {
  contact.asked = true;
  contact.answered = reply.ok();
  contact.status =
      reply.ok() ? absl::Status(static_cast<absl::StatusCode>(reply->code()), reply->problem()) : reply.status();
  contact.reply = std::move(reply).value_or(pb::PeerReply());
  if (contact.answered) contact.target.name = contact.reply.host();
}

void FanOut::Ask(const Contacts& contacts, const std::function<void(const Contact&, pb::PeerRequest&)>& fill,
                 int64_t work_ns) {
  const auto request_for = [&](const Contact& contact) {
    pb::PeerRequest request = identity_;
    fill(contact, request);
    return request;
  };
  Contacts remote;
  std::future<pb::PeerReply> own;
  for (Contact* contact : contacts) {
    if (contact->local) {
      own = std::async(work_ns > 0 ? std::launch::async : std::launch::deferred, local_.answer, request_for(*contact));
    } else if (contact->target.status.ok()) {
      remote.push_back(contact);
    } else {
      Take(*contact, contact->target.status);
    }
  }
  std::vector<int64_t> sent_ns(remote.size());
  const auto make = [&](size_t index) {
    sent_ns[index] = local_.now();
    return request_for(*remote[index]);
  };
  const auto take = [&](size_t index, absl::StatusOr<pb::PeerReply> reply) {
    Contact& contact = *remote[index];
    const int64_t round_trip_ns = local_.now() - sent_ns[index];
    if (reply.ok() && reply->now_ns() >= 0 && round_trip_ns < contact.round_trip_ns) {
      contact.round_trip_ns = round_trip_ns;
      contact.offset_ns = reply->now_ns() - sent_ns[index] - round_trip_ns / 2;
    }
    Take(contact, std::move(reply));
  };
  if (!remote.empty()) {
    links_->Ask(EndpointsOf(remote), options_.timeout_ns + work_ns + kTimeForEachHostNs * remote.size(), make, take);
  }
  if (own.valid()) {
    Take(self(), own.get());
    by_daemon_[self().reply.daemon()] = &self();
  }
  for (Contact* contact : remote) {
    if (!contact->answered) continue;
    Contact* first = by_daemon_.try_emplace(contact->reply.daemon(), contact).first->second;
    contact->duplicate = first != contact;
    // Others are likelier to reach this daemon by a name from the list than by its own.
    if (first->local && !IsLoopback(contact->target.endpoint.host)) first->target.address = contact->target.address;
  }
}

int64_t FanOut::AgreeOnTime(const Contacts& contacts, int64_t lead_ns) {
  // An earlier call's round trip includes the handshakes.
  Contacts remote = contacts;
  std::erase(remote, &self());
  Ask(remote, [](const Contact& /*contact*/, pb::PeerRequest& /*request*/) {});
  int64_t slowest_ns = 0;
  for (const Contact* contact : remote) {
    if (contact->status.ok()) slowest_ns = std::max(slowest_ns, contact->round_trip_ns);
  }
  return local_.now() + lead_ns + std::min(2 * slowest_ns, kMaxSpreadNs);
}

void FanOut::Fetch(const Contacts& contacts, const pb::FetchRequest& request, int64_t timeout_ns,
                   const std::function<bool(size_t index, pb::FetchChunk&)>& take) {
  if (contacts.empty()) return;
  pb::PeerRequest whole = identity_;
  *whole.mutable_fetch() = request;
  links_->Fetch(EndpointsOf(contacts), timeout_ns, whole, take,
                [&](size_t index, const absl::Status& status) { contacts[index]->status = status; });
}

}  // namespace ndtrace
