#include "daemon/cluster/fan_out.h"

#include <algorithm>
#include <future>
#include <set>

#include "absl/strings/ascii.h"

namespace ndtrace {
namespace {

// One thread makes all the TLS handshakes, so a wide call needs longer.
constexpr int64_t kTimeForEachHostNs = 5 * kMillisecond;
constexpr int64_t kMaxSpreadNs = 2 * kSecond;

std::vector<HostPort> EndpointsOf(const Peers& peers) {
  std::vector<HostPort> endpoints;
  endpoints.reserve(peers.size());
  for (const Peer* peer : peers) endpoints.push_back(peer->target.endpoint);
  return endpoints;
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
  std::vector<HostTime> sent_at(remote.size());
  const auto make = [&](size_t index) {
    sent_at[index] = local_.now();
    return request_for(*remote[index]);
  };
  const auto take = [&](size_t index, absl::StatusOr<pb::PeerReply> reply) {
    Peer& peer = *remote[index];
    const int64_t round_trip_ns = local_.now() - sent_at[index];
    if (reply.ok() && reply->now_ns() >= 0 && round_trip_ns < peer.round_trip_ns) {
      peer.round_trip_ns = round_trip_ns;
      peer.offset_ns = HostTime{reply->now_ns()} - sent_at[index] - round_trip_ns / 2;
    }
    StoreReply(peer, std::move(reply));
  };
  if (!remote.empty()) {
    links_->Ask(EndpointsOf(remote), options_.timeout_ns + work_ns + kTimeForEachHostNs * remote.size(), make, take);
  }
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
