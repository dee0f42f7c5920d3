#pragma once

#include "cli/client.h"
#include "daemon/server/step_window.h"

namespace ndtrace {

struct StartOptions {
  ControlOptions control;
  pb::Level level = pb::LEVEL_KERNELS;
  RecordingLength length;
};

// Fails if no rank answers.
absl::Status RunStart(const StartOptions& options);

}  // namespace ndtrace
