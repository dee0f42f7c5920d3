#pragma once

// Clock probes, apart from any socket or clock.
//
// A packet is four little-endian 64-bit fields, then 16 bytes of their HMAC-SHA256 under the reference's key:
//
//   query      1, id, 0, 0
//   answer     2, id, when the query arrived, 0
//   follow-up  3, id, when the query arrived, when the answer left
//
// The time at which a packet left is known only afterwards, hence the follow-up.

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "proto/capture.pb.h"

namespace ndtrace {

// Sends a packet, and returns a time before which it had not left.
using SendProbePacket = std::function<int64_t(std::string_view)>;

// Sends nothing, and returns false, unless the packet is a query under that key.
bool AnswerProbe(std::string_view key, std::string_view packet, int64_t arrived_by_ns, const SendProbePacket& send);

// Probes one reference. Packets may be lost, doubled or out of order.
class Prober {
 public:
  // `first_id` must be random, so that no recorded answer fits a later query.
  Prober(std::string key, uint64_t first_id) : key_(std::move(key)), next_id_(first_id) {}

  void Ask(const SendProbePacket& send);
  // The exchange that this packet completes, if any.
  std::optional<pb::ClockExchange> Take(std::string_view packet, int64_t arrived_by_ns);

 private:
  struct Pending {
    int64_t sent_ns = 0;
    std::optional<int64_t> arrived_ns;   // The query, at the reference.
    std::optional<int64_t> left_ns;      // The answer, from there,
    std::optional<int64_t> answered_ns;  // and here.
  };

  std::string key_;
  uint64_t next_id_;
  std::map<uint64_t, Pending> pending_;
};

}  // namespace ndtrace
