#pragma once

#include "cli/client.h"

namespace ndtrace {

struct StartOptions {
  ControlOptions control;
  pb::Level level = pb::LEVEL_KERNELS;
  int64_t duration_ns = 0;
};

// Fails if no rank answers.
absl::Status RunStart(const StartOptions& options);

}  // namespace ndtrace
