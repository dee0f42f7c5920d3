#pragma once

#include "base/clock.h"
#include "cli/client.h"

namespace ndtrace {

struct StatusOptions {
  ControlOptions control;
  bool watch = false;
  int64_t interval_ns = kSecond;
};

// With `watch`, it goes on until the job has ended.
absl::Status RunStatus(const StatusOptions& options);

}  // namespace ndtrace
