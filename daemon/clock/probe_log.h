#pragma once

// What a part keeps of its host's probes, and what follows from them.

#include <optional>

#include "daemon/clock/offset_fit.h"
#include "proto/capture.pb.h"

namespace ndtrace {

inline constexpr int kMaxExchanges = 1024;

// Keeps the exchange if it is the fastest of its window.
void KeepFastest(const pb::ClockExchange& exchange, pb::ClockProbes& probes);

// From host time to the reference's. Nothing if there are no exchanges, or they contradict each other.
std::optional<OffsetFit> FitProbes(const pb::ClockProbes& probes, Period period);

}  // namespace ndtrace
