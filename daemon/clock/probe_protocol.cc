#include "daemon/clock/probe_protocol.h"

#include <openssl/crypto.h>
#include <openssl/hmac.h>

#include <array>
#include <bit>
#include <cstring>

#include "proto/records.h"

namespace ndtrace {
namespace {

constexpr uint64_t kMostPending = 64;
constexpr size_t kSealBytes = 16;

struct ProbeFields {
  enum Kind : uint64_t { kQuery = 1, kAnswer, kFollowUp };
  uint64_t kind;
  uint64_t id;
  int64_t arrived_ns;
  int64_t left_ns;
};
static_assert(std::endian::native == std::endian::little && sizeof(ProbeFields) == 32);

std::string Seal(std::string_view key, const ProbeFields& fields) {
  std::array<unsigned char, sizeof(fields) + EVP_MAX_MD_SIZE> bytes{};
  std::memcpy(bytes.data(), &fields, sizeof(fields));
  if (!HMAC(EVP_sha256(), key.data(), key.size(), bytes.data(), sizeof(fields), &bytes[sizeof(fields)], nullptr)) {
    return "";
  }
  return {bytes.begin(), bytes.begin() + sizeof(fields) + kSealBytes};
}

std::optional<ProbeFields> Unseal(std::string_view key, std::string_view packet) {
  ProbeFields fields{};
  if (packet.size() != sizeof(fields) + kSealBytes) return std::nullopt;
  std::memcpy(&fields, packet.data(), sizeof(fields));
  const std::string sealed = Seal(key, fields);
  if (sealed.empty() || CRYPTO_memcmp(sealed.data(), packet.data(), packet.size()) != 0) return std::nullopt;
  if (std::min(fields.arrived_ns, fields.left_ns) < 0 || std::max(fields.arrived_ns, fields.left_ns) > kMaxTime) {
    return std::nullopt;
  }
  return fields;
}

}  // namespace

bool AnswerProbe(std::string_view key, std::string_view packet, int64_t arrived_by_ns, const SendProbePacket& send) {
  const std::optional<ProbeFields> query = Unseal(key, packet);
  if (!query || query->kind != ProbeFields::kQuery) return false;
  const int64_t left_ns = send(Seal(key, {ProbeFields::kAnswer, query->id, arrived_by_ns, 0}));
  send(Seal(key, {ProbeFields::kFollowUp, query->id, arrived_by_ns, left_ns}));
  return true;
}

void Prober::Ask(const SendProbePacket& send) {
  pending_.erase(next_id_ - kMostPending);
  pending_[next_id_] = {.sent_ns = send(Seal(key_, {ProbeFields::kQuery, next_id_, 0, 0}))};
  ++next_id_;
}

std::optional<pb::ClockExchange> Prober::Take(std::string_view packet, int64_t arrived_by_ns) {
  const std::optional<ProbeFields> fields = Unseal(key_, packet);
  const auto found = fields && fields->kind != ProbeFields::kQuery ? pending_.find(fields->id) : pending_.end();
  if (found == pending_.end()) return std::nullopt;
  Pending& pending = found->second;
  // A doubled query is answered twice, and one answer's follow-up says nothing of the other.
  if (pending.arrived_ns.value_or(fields->arrived_ns) != fields->arrived_ns) return std::nullopt;
  pending.arrived_ns = fields->arrived_ns;
  if (fields->kind == ProbeFields::kFollowUp) pending.left_ns = fields->left_ns;
  if (fields->kind == ProbeFields::kAnswer) pending.answered_ns = pending.answered_ns.value_or(arrived_by_ns);
  if (!pending.left_ns || !pending.answered_ns) return std::nullopt;
  pb::ClockExchange exchange;
  exchange.set_sent_ns(pending.sent_ns);
  exchange.set_elapsed_ns(*pending.answered_ns - pending.sent_ns);
  exchange.set_most_ns(fields->arrived_ns - pending.sent_ns);
  exchange.set_least_ns(*pending.left_ns - *pending.answered_ns);
  pending_.erase(found);
  return exchange;
}

}  // namespace ndtrace
