#include "daemon/clock/probe_log.h"

#include "base/clock.h"
#include "proto/records.h"

namespace ndtrace {
namespace {

constexpr int64_t kFirstWindowNs = 100 * kMillisecond;

void AppendOrReplace(const pb::ClockExchange& exchange, pb::ClockProbes& probes) {
  const auto round_trip_ns = [](const pb::ClockExchange& each) { return each.most_ns() - each.least_ns(); };
  pb::ClockExchange* last = probes.exchanges().empty() ? nullptr : &*probes.mutable_exchanges()->rbegin();
  if (last == nullptr || exchange.sent_ns() / probes.window_ns() > last->sent_ns() / probes.window_ns()) {
    *probes.add_exchanges() = exchange;
  } else if (round_trip_ns(exchange) < round_trip_ns(*last)) {
    *last = exchange;
  }
}

}  // namespace

void KeepFastest(const pb::ClockExchange& exchange, pb::ClockProbes& probes) {
  probes.set_window_ns(std::max(probes.window_ns(), kFirstWindowNs));
  AppendOrReplace(exchange, probes);
  while (probes.exchanges_size() > kMaxExchanges) {
    probes.set_window_ns(2 * probes.window_ns());
    google::protobuf::RepeatedPtrField<pb::ClockExchange> all;
    all.Swap(probes.mutable_exchanges());
    for (const pb::ClockExchange& each : all) AppendOrReplace(each, probes);
  }
}

std::optional<OffsetFit> FitProbes(const pb::ClockProbes& probes, Period period) {
  OffsetEvidence evidence;
  for (const pb::ClockExchange& each : probes.exchanges()) {
    // A host's monotonic clock counts from its boot. Far larger values are damage, and would overflow.
    constexpr int64_t kLargest = kMaxTime / 8;
    if (std::min({each.sent_ns(), each.elapsed_ns(), each.most_ns(), each.least_ns()}) < -kLargest ||
        std::max({each.sent_ns(), each.elapsed_ns(), each.most_ns(), each.least_ns()}) > kLargest) {
      return std::nullopt;
    }
    evidence.at_most.push_back({each.sent_ns(), each.most_ns()});
    evidence.at_least.push_back({each.sent_ns() + each.elapsed_ns(), each.least_ns()});
  }
  return FitOffset(evidence, period);
}

}  // namespace ndtrace
