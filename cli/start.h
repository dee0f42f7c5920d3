#pragma once

#include "cli/client.h"
#include "daemon/server/step_window.h"

namespace ndtrace {

struct StartOptions {
  ControlOptions control;
  pb::Level level = pb::LEVEL_KERNELS;
  RecordingLength length;
  int64_t keep_ns = 0;
  int64_t every_ns = 0;
};

// Fails if no rank answers.
absl::Status RunStart(const StartOptions& options);

}  // namespace ndtrace
