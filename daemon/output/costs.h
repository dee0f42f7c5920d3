#pragma once

#include <array>
#include <string_view>

#include "daemon/analysis/breakdown/breakdown.h"

namespace ndtrace {

// The costs that a GPU's time is divided into, under the names that the text, the page and the docs give them.
struct CostName {
  std::string_view key;  // In JSON.
  std::string_view name;
  std::string_view meaning;
  double (*of)(const Breakdown&);
  std::string_view name_in_diff;  // In the JSON of `diff`, which had these before it had the keys.
};

inline constexpr std::array<CostName, 7> kCostNames = {{
    {"compute_ns", "compute", "kernels that do not communicate", [](const Breakdown& time) { return time.compute; },
     "compute"},
    {"transfer_ns", "transfer", "communication with no compute beside it",
     [](const Breakdown& time) { return time.all_transfer(); }, "exposed transfer"},
    {"wait_ns", "wait", "waiting for a peer to begin an operation",
     [](const Breakdown& time) { return time.all_wait(); }, "waiting for peers"},
    {"bubble_ns", "bubble", "waiting for another pipeline stage", [](const Breakdown& time) { return time.bubble; },
     "pipeline bubble"},
    {"copy_ns", "copy", "copies with no kernel beside them", [](const Breakdown& time) { return time.copy; },
     "exposed copies"},
    {"idle_host_ns", "idle (host)", "the host has not launched the next kernel",
     [](const Breakdown& time) { return time.idle_host; }, "idle, host late"},
    {"idle_stream_ns", "idle (stream)", "gaps between kernels that were launched",
     [](const Breakdown& time) { return time.idle_stream; }, "idle, stream waited"},
}};

// The key must be one of them.
inline const CostName& CostByKey(std::string_view key) { return *std::ranges::find(kCostNames, key, &CostName::key); }

}  // namespace ndtrace
