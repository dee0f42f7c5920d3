#pragma once

#include <cstdint>
#include <functional>

#include "daemon/server/coordinator.h"

namespace ndtrace {

// Finds out whether the jobs whose ledgers have fallen silent are stalled, and keeps their evidence. For one thread,
// which it holds up for seconds at a time.
class StallWatch {
 public:
  StallWatch(Host& host, std::function<Coordinator(const Caller&)> coordinator)
      : host_(host), coordinator_(std::move(coordinator)) {}

  // Call it several times a second.
  void Poll();

 private:
  Host& host_;
  const std::function<Coordinator(const Caller&)> coordinator_;
  int64_t save_at_ns_ = 0;
};

}  // namespace ndtrace
