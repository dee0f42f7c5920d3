#include "daemon/cluster/fan_out.h"

#include <algorithm>
#include <future>
#include <set>
#include <span>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "proto/records.h"

namespace ndtrace {
namespace {

// One thread makes all the TLS handshakes, so a wide call needs longer.
constexpr int64_t kTimeForEachHostNs = 5 * kMillisecond;
constexpr int64_t kMaxSpreadNs = 2 * kSecond;
constexpr int64_t kMostRelayedWorkNs = 60 * kSecond;

std::vector<HostPort> EndpointsOf(const Peers& peers) {
  std::vector<HostPort> endpoints;
  endpoints.reserve(peers.size());
  for (const Peer* peer : peers) endpoints.push_back(peer->target.endpoint);
  return endpoints;
}

void NoteClock(Peer& peer, int64_t offset_ns, int64_t round_trip_ns) {
  if (round_trip_ns < peer.round_trip_ns) peer.offset_ns = offset_ns, peer.round_trip_ns = round_trip_ns;
}

void StoreReply(Peer& peer, absl::StatusOr<pb::PeerReply> reply) {
  peer.asked = true;
  peer.answered = reply.ok();
  peer.status =
      reply.ok() ? absl::Status(static_cast<absl::StatusCode>(reply->code()), reply->problem()) : reply.status();
  peer.reply = std::move(reply).value_or(pb::PeerReply());
  if (peer.answered) peer.target.name = peer.reply.host();
}

}  // namespace

FanOut::FanOut(const PeerOptions& options, LocalPeer local, std::unique_ptr<PeerLinks> links, pb::PeerRequest identity)
    : options_(options), local_(std::move(local)), links_(std::move(links)), identity_(std::move(identity)) {
  const bool one_address = options.listen && options.listen->host != "0.0.0.0" && options.listen->host != "::";
  const HostPort own = one_address ? *options.listen : HostPort{absl::AsciiStrToLower(local_.name), options.port()};
  peers_.push_back({.target = {.name = local_.name, .address = own.ToString()}, .local = true, .round_trip_ns = 0});
  if (one_address) by_endpoint_[own.ToString()] = &self();
}

bool FanOut::IsSelf(const std::string& name) const {
  const absl::StatusOr<HostPort> host = ParseHostPort(name);
  if (name == peers_.front().target.address) return true;
  if (!host.ok() || (host->port != 0 && host->port != options_.port())) return false;
  // Schedulers write a host's name without its domain.
  const std::string own = absl::AsciiStrToLower(local_.name);
  return host->host == own || host->host == own.substr(0, own.find('.'));
}

std::vector<Peers> FanOut::Add(const std::vector<std::string>& names) {
  std::vector<std::string> others = names;
  std::erase_if(others, [&](const std::string& name) { return IsSelf(name); });
  std::vector<std::vector<PeerTarget>> targets;
  if (!others.empty()) targets = FindTargets(others, options_);
  std::vector<Peers> result;
  auto next = targets.begin();
  for (const std::string& name : names) {
    Peers& found = result.emplace_back();
    if (IsSelf(name)) {
      found.push_back(&self());
      continue;
    }
    for (PeerTarget& target : *next++) {
      Peer*& known = by_endpoint_[target.status.ok() ? target.endpoint.ToString() : target.address];
      if (known == nullptr) known = &peers_.emplace_back(Peer{.target = std::move(target)});
      found.push_back(known);
    }
  }
  return result;
}

Peers FanOut::AddWithSelf(const std::vector<std::string>& names) {
  Peers all = {&self()};
  std::set<Peer*> seen = {&self()};
  for (const Peers& each : Add(names)) {
    std::ranges::copy_if(each, std::back_inserter(all), [&](Peer* peer) { return seen.insert(peer).second; });
  }
  return all;
}

void FanOut::AskDirectly(const Peers& remote, const RequestFor& request_for, int64_t work_ns) {
  if (remote.empty()) return;
  std::vector<HostTime> sent_at(remote.size());
  const auto make = [&](size_t index) {
    sent_at[index] = local_.now();
    return request_for(*remote[index]);
  };
  const auto take = [&](size_t index, absl::StatusOr<pb::PeerReply> reply) {
    const int64_t round_trip_ns = local_.now() - sent_at[index];
    if (reply.ok() && reply->now_ns() >= 0)
      NoteClock(*remote[index], HostTime{reply->now_ns()} - sent_at[index] - round_trip_ns / 2, round_trip_ns);
    StoreReply(*remote[index], std::move(reply));
  };
  links_->Ask(EndpointsOf(remote), options_.timeout_ns + work_ns + kTimeForEachHostNs * remote.size(), make, take);
}

Peers FanOut::AskThroughRelays(const Peers& remote, const RequestFor& request_for, int64_t work_ns) {
  const size_t width = options_.relay_hosts;
  const auto hosts_of = [&](size_t relay) {
    return std::span(remote).subspan(relay * width, std::min(width, remote.size() - relay * width));
  };
  Peers relays, left;
  for (size_t first = 0; first < remote.size(); first += width) relays.push_back(remote[first]);
  std::vector<HostTime> sent_at(relays.size());
  const auto make = [&](size_t index) {
    pb::PeerRequest request = identity_;
    request.mutable_relay()->set_work_ns(work_ns);
    for (const Peer* peer : hosts_of(index)) {
      pb::PeerRelay::Call& call = *request.mutable_relay()->add_calls();
      if (peer != relays[index]) call.set_address(peer->target.address);
      *call.mutable_request() = request_for(*peer);
    }
    sent_at[index] = local_.now();
    return request;
  };
  const auto take = [&](size_t index, absl::StatusOr<pb::PeerReply> reply) {
    const std::span<Peer* const> hosts = hosts_of(index);
    // An older daemon answers without passing anything on.
    if (!reply.ok() || reply->relayed().results_size() != hosts.size()) {
      const bool lost = absl::IsUnavailable(reply.status()) || absl::IsDeadlineExceeded(reply.status());
      if (lost) StoreReply(*hosts.front(), reply.status());
      left.insert(left.end(), hosts.begin() + lost, hosts.end());
      return;
    }
    // As in NTP, the time that the relay took is no part of the round trip.
    const auto sound = [](int64_t ns) { return std::clamp(ns, -kMaxTime / 8, kMaxTime / 8); };
    const int64_t there_ns = HostTime{sound(reply->relayed().received_ns())} - sent_at[index];
    const int64_t round_trip_ns = std::max<int64_t>(there_ns + (local_.now() - HostTime{sound(reply->now_ns())}), 0);
    auto host = hosts.begin();
    for (pb::PeerRelayed::Result& result : *reply->mutable_relayed()->mutable_results()) {
      Peer& peer = **host++;
      if (result.has_reply()) {
        NoteClock(peer, there_ns - round_trip_ns / 2 + sound(result.offset_ns()),
                  round_trip_ns + std::abs(sound(result.round_trip_ns())));
        StoreReply(peer, std::move(*result.mutable_reply()));
      } else if (result.contacted() && result.code() != 0) {
        StoreReply(peer, absl::Status(static_cast<absl::StatusCode>(result.code()), result.problem()));
      } else {
        left.push_back(&peer);
      }
    }
  };
  // A relay waits for a silent host, and that long again after the last answer.
  const int64_t timeout_ns = 3 * options_.timeout_ns + work_ns + kTimeForEachHostNs * (relays.size() + width);
  links_->Ask(EndpointsOf(relays), timeout_ns, make, take);
  return left;
}

pb::PeerReply FanOut::Relay(const pb::PeerRelay& relay, const pb::ClockReference& own_clock) {
  is_relay_ = true;
  const HostTime received = local_.now();
  pb::PeerReply reply = local_.answer(identity_);
  if (relay.calls().empty() || relay.calls_size() > kMostRelayHosts) return reply;
  std::vector<std::string> addresses;
  for (int call = 1; call < relay.calls_size(); ++call) addresses.push_back(relay.calls(call).address());
  // By call. Null where the address does not stand for one further daemon that may be contacted.
  Peers peers = {&self()};
  std::map<const Peer*, const pb::PeerRequest*> requests = {{&self(), &relay.calls(0).request()}};
  for (const Peers& each : Add(addresses)) {
    const bool usable = each.size() == 1 && each[0]->target.status.ok() &&
                        requests.emplace(each[0], &relay.calls(peers.size()).request()).second;
    peers.push_back(usable ? each[0] : nullptr);
  }
  Peers asked = peers;
  std::erase(asked, nullptr);
  const auto fill = [&](const Peer& peer, pb::PeerRequest& request) {
    request = *requests.at(&peer);
    request.clear_relay();
    request.set_uid(identity_.uid());
    request.set_admin(identity_.admin());
    if (peer.local) return;
    if (request.start().has_clock()) *request.mutable_start()->mutable_clock() = own_clock;
    if (request.has_check()) *request.mutable_check() = own_clock;
  };
  Ask(asked, fill, std::clamp<int64_t>(relay.work_ns(), 0, kMostRelayedWorkNs));
  // The connections are new, so a call that compares clocks is made again without the handshakes.
  if (relay.calls(0).request().call_case() == pb::PeerRequest::CALL_NOT_SET) Ask(WithoutFailed(asked), fill);

  reply.mutable_relayed()->set_received_ns(received);
  for (Peer* peer : peers) {
    pb::PeerRelayed::Result& result = *reply.mutable_relayed()->add_results();
    if (peer == nullptr) continue;
    result.set_contacted(true);
    if (peer->answered) {
      *result.mutable_reply() = std::move(peer->reply);
      result.set_offset_ns(peer->offset_ns);
      result.set_round_trip_ns(peer->round_trip_ns);
    } else {
      result.set_code(static_cast<uint32_t>(peer->status.code()));
      result.set_problem(absl::StrCat(peer->status.message()));
    }
  }
  reply.set_now_ns(local_.now());
  return reply;
}

void FanOut::Ask(const Peers& peers, const std::function<void(const Peer&, pb::PeerRequest&)>& fill, int64_t work_ns) {
  const auto request_for = [&](const Peer& peer) {
    pb::PeerRequest request = identity_;
    fill(peer, request);
    return request;
  };
  Peers remote;
  std::future<pb::PeerReply> own;
  for (Peer* peer : peers) {
    if (peer->local) {
      own = std::async(work_ns > 0 ? std::launch::async : std::launch::deferred, local_.answer, request_for(*peer));
    } else if (peer->target.status.ok()) {
      remote.push_back(peer);
    } else {
      StoreReply(*peer, peer->target.status);
    }
  }
  const bool relayed = !is_relay_ && options_.needs_relays(remote.size());
  AskDirectly(relayed ? AskThroughRelays(remote, request_for, work_ns) : remote, request_for, work_ns);
  if (own.valid()) {
    StoreReply(self(), own.get());
    by_daemon_[self().reply.daemon()] = &self();
  }
  for (Peer* peer : remote) {
    if (!peer->answered) continue;
    Peer* first = by_daemon_.try_emplace(peer->reply.daemon(), peer).first->second;
    peer->duplicate = first != peer;
    // Others are likelier to reach this daemon by a name from the list than by its own.
    if (first->local && !IsLoopback(peer->target.endpoint.host)) first->target.address = peer->target.address;
  }
}

HostTime FanOut::AgreeOnTime(const Peers& peers, int64_t lead_ns) {
  // An earlier call's round trip includes the handshakes.
  Peers remote = peers;
  std::erase(remote, &self());
  Ask(remote, [](const Peer& /*peer*/, pb::PeerRequest& /*request*/) {});
  int64_t slowest_ns = 0;
  for (const Peer* peer : remote) {
    if (peer->status.ok()) slowest_ns = std::max(slowest_ns, peer->round_trip_ns);
  }
  // A relay connects to its hosts anew for each call.
  if (options_.needs_relays(remote.size())) lead_ns += kTimeForEachHostNs * options_.relay_hosts;
  return local_.now() + lead_ns + std::min(2 * slowest_ns, kMaxSpreadNs);
}

void FanOut::Fetch(const Peers& peers, const pb::FetchRequest& request, int64_t timeout_ns,
                   const std::function<bool(size_t index, pb::FetchChunk&)>& take) {
  if (peers.empty()) return;
  pb::PeerRequest whole = identity_;
  *whole.mutable_fetch() = request;
  links_->Fetch(EndpointsOf(peers), timeout_ns, whole, take,
                [&](size_t index, const absl::Status& status) { peers[index]->status = status; });
}

}  // namespace ndtrace
